"""A party's side of secure sums: pairwise masks (Bonawitz et al. 2017), without drop-outs.

Each pair of parties derives one stream, which the first adds and the second subtracts. So the
masks cancel in the total, and in nothing less. `strategies/secure_sums.py` is the server's side.
"""

import secrets
from dataclasses import replace
from hashlib import sha256

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from clients.protection.policy import FEWEST_PARTIES
from clients.protection.site import Site
from clients.protocol import fixed_point
from clients.protocol.arrays import Array
from clients.protocol.codec import pack
from clients.protocol.errors import InputError, OwnersError
from clients.protocol.messages import JOB, ROWS, MaskedReply, MaskIsUsed, Reply, RoundRequest, Shape

_PLAIN = ("receipt", "steps", "diverged")
"""What the server gets of each job as it is. It gets the counts of scored rows too."""


def public_key(site: Site) -> str:
    """Return a site's public key. The site makes its private key at the first call."""
    return _private_key(site, site.name).public_key().public_bytes_raw().hex()


def fingerprint(key: str) -> str:
    """Return 128 bits of a public key's hash, in groups that can be read out."""
    return sha256(key.encode()).digest()[:16].hex(" ", 2)


def _private_key(site: Site, party: str) -> X25519PrivateKey:
    if not site.name:  # a simulated client's key is no secret
        return X25519PrivateKey.from_private_bytes(sha256(party.encode()).digest())
    new = X25519PrivateKey.generate().private_bytes_raw().hex()
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(site.records.first("key", new)))


def mask(reply: Reply, request: RoundRequest, site: Site) -> MaskedReply | MaskIsUsed:
    """Mask the sums, and drop all that is by client but the row counts and the receipts."""
    if (
        any(reply.states)
        or any(reply.sent)
        or request.each_model
        or request.order != "side by side"
    ):
        raise InputError(
            "The strategy needs each client's own model or state, and secure sums give only "
            "totals. Choose another strategy."
        )
    clients, parties = request.assignments, len(request.setup.mask_keys)
    words = fixed_point.ROUND_WORDS if request.round else fixed_point.SET_UP_WORDS
    jobs = {name: own for name, own in reply.by_client.get(JOB, {}).items() if name in _PLAIN}
    overflowed = np.zeros(len(clients.run), bool)
    diverged, numbers = jobs.get("diverged", overflowed), []
    for number, values in enumerate(map(_values, reply.sums)):
        own = clients.of_run(number)
        if fixed_point.fits(values, words, parties) and not diverged[own].any():
            numbers.append(fixed_point.encode(values, words))
        else:  # with zeros here, the total would be that of the other sites
            overflowed[own] = True
            noise = secrets.token_bytes(8 * words * len(values))
            numbers.append(np.frombuffer(noise, np.uint64).reshape(-1, words))

    by_client = {JOB: jobs | {"overflowed": overflowed}, ROWS: reply.by_client.get(ROWS, {})}
    outline = fixed_point.map_leaves(tuple(reply.sums), lambda leaf: Shape(np.shape(leaf)))
    plain = Reply((), by_client, notes=reply.notes)
    return _with_masks(MaskedReply(outline, np.concatenate(numbers), plain), request, site)


def _values(sums: object) -> Array:
    leaves = [np.zeros(0)]
    fixed_point.map_leaves(sums, lambda leaf: leaves.append(np.ravel(leaf)))
    values = np.concatenate(leaves, dtype=np.float64)
    # A count that was divided and multiplied again is off in its last bits, which would tell it.
    quarters = np.rint(4 * values) / 4
    return np.where(np.isclose(values, quarters, rtol=1e-13, atol=0), quarters, values)


def _with_masks(reply: MaskedReply, request: RoundRequest, site: Site) -> MaskedReply | MaskIsUsed:
    assert request.masking
    identifier, party = request.masking.identifier, request.masking.party
    keys, private = dict(request.setup.mask_keys), _private_key(site, party)
    if site.name and (party != site.name or keys.get(party) != public_key(site)):
        raise InputError("The site's key for secure sums has changed. Resume the study.")
    if len(keys) < FEWEST_PARTIES:
        raise InputError(f"Secure sums need {FEWEST_PARTIES} sites. Add sites.")
    # A last number, which is zero, shows the server whether the masks have cancelled.
    numbers = np.pad(reply.words, ((0, 1), (0, 0)))
    # Two plaintexts under one stream would give away their difference.
    digest = sha256(numbers.data).hexdigest()
    if site.name and site.records.first(f"mask {identifier}", digest) != digest:
        return MaskIsUsed()

    # All that the request has in common for the parties. The setup has the list of sites.
    common = request.setup, request.round, request.runs, request.models, request.received
    context = sha256(pack((identifier, common, request.given, request.scored))).digest()
    for other in _partners(party, list(keys), site):
        if site.name:
            _require_pinned(other, keys[other], site)
            theirs = X25519PublicKey.from_public_bytes(bytes.fromhex(keys[other]))
        else:
            theirs = _private_key(site, other).public_key()
        stream = _stream(private.exchange(theirs), context, numbers)
        if party > other:
            stream = fixed_point.negative(stream)
        numbers = fixed_point.add(numbers, stream)
    return replace(reply, words=numbers)


def _partners(party: str, parties: list[str], site: Site) -> list[str]:
    """Return those with whom a party shares a mask: at a real site, all the others.

    A simulated client's masks hide nothing. With its two neighbours in a ring they cancel as well,
    and a round's cost then grows with K and not with its square.
    """
    if site.name:
        return [other for other in parties if other != party]
    at = parties.index(party)
    return list({parties[at - 1], parties[(at + 1) % len(parties)]})


def _require_pinned(other: str, key: str, site: Site) -> None:
    """Refuse a key that is neither in the policy nor the one that the site first met."""
    if not site.policy:
        return
    offered = fingerprint(key)
    pinned = site.policy.fingerprints.get(other) or site.records.first(f"key of {other}", offered)
    if pinned.lower().replace(" ", "") != offered.replace(" ", ""):
        raise OwnersError(
            f"The key of site {other} is not the one that this site knows. Ask this site's owner "
            "to run `fedgen deploy log`, which says how to accept it.",
            f"The server gave the fingerprint {offered} for {other}, in place of {pinned}. Ask "
            f"{other} for its own, by telephone and not through the server. If the two agree, put "
            f'fingerprints.{other} = "{offered}" into policy.toml.',
        )


def _stream(secret: bytes, context: bytes, like: Array) -> Array:
    key = HKDF(SHA256(), 32, salt=None, info=b"fedgen secure sums" + context).derive(secret)
    return keystream(key, like.size).reshape(like.shape)


def keystream(key: bytes, words: int, step: int = 0) -> Array:
    """Return 64-bit words of ChaCha20. A key must serve only once for each `step`."""
    nonce = bytes(8) + step.to_bytes(8, "little")  # the first bytes count the cipher's blocks
    cipher = Cipher(algorithms.ChaCha20(key, nonce), mode=None)
    return np.frombuffer(cipher.encryptor().update(bytes(8 * words)), "<u8")
