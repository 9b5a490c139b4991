"""The paths under which Daytona's protocol is served, and the signature in a toolbox's address."""

import hmac

API_PATH = "/daytona"
NEWER_API_PATH = "/daytona-v2"  # refused, but in words that its clients show
# The load balancer sends all that is below this to the hosts, since Daytona's clients name a workspace in no header.
GATEWAY_PATH = "/daytona-sandbox"
TOOLBOX_PATH = f"{GATEWAY_PATH}/toolbox"  # then /SIGNATURE/ID
PREVIEW_PATH = f"{GATEWAY_PATH}/preview"  # then /ID/PORT, on a stack with no domain


def toolbox_signature(workspace_token: str, api_key_sha256: str) -> str:
    """Return the part of a toolbox's address which shows that the API gave it to the holder of one key.

    The SDK sends the toolbox only its API key, and hosts cannot look keys up. The address is of no use without that
    key, so it is safe in an access log.
    """
    return hmac.new(workspace_token.encode(), f"toolbox {api_key_sha256}".encode(), "sha256").hexdigest()
