"""Constants of the protocol of envd, E2B's in-sandbox daemon, which the gateway implements for the E2B SDK."""

# The SDK picks its requests by this. Raise it only once the gateway serves all that the new version switches on.
ENVD_VERSION = "0.6.4"
ENVD_PORT = 49983
