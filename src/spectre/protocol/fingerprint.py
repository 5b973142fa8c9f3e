"""How two peers tell that they give tokens the same ids."""

import hashlib
from collections.abc import Mapping


def fingerprint(vocabulary: Mapping[str, int]) -> str:
    """A digest of the token-to-id map. Padding rows of an embedding table are not in it."""
    digest = hashlib.sha256()
    for index, token in sorted((index, token.encode()) for token, index in vocabulary.items()):
        digest.update(index.to_bytes(4, "little") + len(token).to_bytes(4, "little") + token)
    return digest.hexdigest()
