"""The options of a command that a client of any protocol passes among its variables."""

# It makes the command wait for the client that started it, however long that stops reading.
WAIT_FOR_READER = {"SANDYARD_OUTPUT": "wait"}
