"""The secret with which a job signs what it puts in stores that have no login."""

import hashlib
import os
import secrets

VARIABLE = "TORCH_NPU_JOB_SECRET"


def given() -> str:
    """The user's own, if there is one."""
    return os.environ.get(VARIABLE, "").strip()


def generate() -> str:
    """A new random secret, in hexadecimal."""
    return secrets.token_hex(32)


def fingerprint(secret: str, run_id: str) -> str:
    """Lets nodes compare secrets in public. It is short and slow, to be of no use for guessing."""
    if not secret:
        return "unset"
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), os.fsencode(run_id), 10**5, 3).hex()
