"""A party's side of secure sums: pairwise masks (Bonawitz et al. 2017), without drop-outs.

Each pair of parties derives one stream, which the first adds and the second subtracts. So the
masks cancel in the total, and in nothing less. `strategies/secure_sums.py` is the server's side.
"""

import secrets
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from clients.protection.policy import FEWEST_PARTIES
from clients.protection.site import Site
from clients.protocol import fixed_point
from clients.protocol.arrays import Array, Arrays
from clients.protocol.codec import pack
from clients.protocol.errors import InputError, OwnersError
from clients.protocol.messages import (
    ColumnSums,
    CountCells,
    MaskedReply,
    MaskIsUsed,
    RoundReply,
    RoundRequest,
    Shape,
    SumColumns,
    Summing,
)
from clients.protocol.scores import ClientScores

_BY_SITE = ("receipt", "steps", "diverged")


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


def mask_column_sums(reply: ColumnSums, request: SumColumns, site: Site) -> object:
    """Mask the count, the sum and the sum of squares, which unlike a scatter can be added."""
    counts, totals, scatters = reply.sums["moments"].transpose(1, 0, 2)
    squares = scatters + totals**2 / np.maximum(counts, 1)
    by_client = reply.sums | {"moments": np.stack([counts, totals, squares], axis=1)}
    sums = {name: own.sum(axis=0) for name, own in by_client.items()}
    return mask_sums(sums | {"cells": reply.cells}, request, site)


def mask_sums(sums: Arrays, request: SumColumns | CountCells, site: Site) -> object:
    """Mask the sums that a study asks for before its first round."""
    values = _values(sums)
    if not fixed_point.fits(values, fixed_point.SCALING_WORDS, len(request.setup.mask_keys)):
        raise InputError("A column's values are too large for secure sums. Give it a larger unit.")
    numbers = fixed_point.encode(values, fixed_point.SCALING_WORDS)
    common = replace(request, masking=None)
    return _masked(MaskedReply(_outline(sums), numbers), request, common, site)


def mask_round(reply: RoundReply, request: RoundRequest, site: Site) -> object:
    """Mask all but the row counts and the receipts."""
    if any(reply.states) or request.each_model or request.order != "side by side":
        raise InputError(
            "The strategy needs each client's own model or state, and secure sums give only "
            "totals. Choose another strategy."
        )
    given, parties = request.assignments, len(request.setup.mask_keys)
    by_site = RoundReply.empty(request)
    by_site.notes = reply.notes
    by_site.values = {k: v for k, v in reply.values.items() if k in _BY_SITE}
    by_site.scores = {rows: ClientScores(scores.rows) for rows, scores in reply.scores.items()}

    sums = tuple(_sums_of_run(reply, request, number) for number in range(len(request.runs)))
    spoilt = by_site.slot("overflowed", (len(given.run),), False)
    diverged, numbers = reply.values.get("diverged", spoilt), []
    for number, values in enumerate(map(_values, sums)):
        own = given.of_run(number)
        if fixed_point.fits(values, fixed_point.ROUND_WORDS, parties) and not diverged[own].any():
            numbers.append(fixed_point.encode(values, fixed_point.ROUND_WORDS))
        else:  # with zeros here, the total would be that of the other sites
            spoilt[own] = True
            noise = secrets.token_bytes(8 * fixed_point.ROUND_WORDS * len(values))
            numbers.append(np.frombuffer(noise, np.uint64).reshape(-1, fixed_point.ROUND_WORDS))
    common = (request.setup, request.round, request.runs, request.models, request.received)
    unmasked = MaskedReply(_outline(sums), np.concatenate(numbers), by_site)
    return _masked(unmasked, request, (*common, request.scored, request.buffers_only), site)


def _sums_of_run(reply: RoundReply, request: RoundRequest, number: int) -> dict[str, Any]:
    own = request.assignments.of_run(number)
    evidence = dict(reply.evidence[number])
    if np.isnan(evidence.get("optima", 0)).any():  # which means that the model is not linear
        del evidence["optima"]
    sums = {"sent": reply.sent[number], "evidence": evidence, "totals": reply.totals[number]}
    losses = {}
    for rows, scores in reply.scores.items():
        own_scores = scores.take(own)
        weights = request.assignments.weight[own]
        if request.runs[number].pools_rows:
            weights = own_scores.rows
        losses[rows] = {name: _sum_and_weight(own_scores, name, weights) for name in scores.losses}
    models = {} if reply.models is None else {"models": reply.models[number]}
    return sums | models | {"losses": losses}


def _sum_and_weight(scores: ClientScores, loss: str, weights: Array) -> Array:
    means = scores.means(loss)
    # A run lacks the losses that only other runs have. A risk that is NaN has diverged.
    known = scores.rows > 0 if loss == "risk" else ~np.isnan(means)
    return np.array([weights[known] @ means[known], weights[known].sum()])


def _values(sums: object) -> Array:
    leaves: list[Array] = []
    fixed_point.map_leaves(sums, lambda leaf: leaves.append(np.ravel(leaf)))
    values = np.concatenate(leaves, dtype=np.float64)
    # A count that was divided and multiplied again is off in its last bits, which would tell it.
    quarters = np.rint(4 * values) / 4
    return np.where(np.isclose(values, quarters, rtol=1e-13, atol=0), quarters, values)


def _outline(sums: object) -> object:
    return fixed_point.map_leaves(sums, lambda leaf: Shape(np.shape(leaf)))


def _masked(
    reply: MaskedReply, request: Summing, common: object, site: Site
) -> MaskedReply | MaskIsUsed:
    """Add the masks. `common` is the part of the request that is the same for every party."""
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

    context = sha256(pack((identifier, common))).digest()  # the setup has the list of sites
    for other, key in keys.items():
        if other == party:
            continue
        if site.name:
            _require_pinned(other, key, site)
            theirs = X25519PublicKey.from_public_bytes(bytes.fromhex(key))
        else:
            theirs = _private_key(site, other).public_key()
        stream = _stream(private.exchange(theirs), context, numbers)
        numbers = fixed_point.add(
            numbers, stream if party < other else fixed_point.negative(stream)
        )
    return replace(reply, words=numbers)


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
    cipher = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None)  # each key is used once
    return np.frombuffer(cipher.encryptor().update(bytes(like.nbytes)), "<u8").reshape(like.shape)
