"""What the parts of the platform agree on about commands, whichever protocol their client speaks."""

# Has a folder for each session, in which the file `state` holds its shell's variables.
SESSIONS_FOLDER = "/tmp/.sandyard-sessions"

# Among a command's variables, this makes it wait for the client that started it, however long that stops reading.
WAIT_FOR_READER = {"SANDYARD_OUTPUT": "wait"}
