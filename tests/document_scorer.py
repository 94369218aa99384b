"""A scorer written from docs/format.md and docs/hashing.md, with no code of fmstream's."""

import ast
import itertools
import json
import math
import re
import string
import struct
from datetime import UTC

import mmh3
import numpy as np
from safetensors import safe_open

RARE, WORD = 2**48 - 1, 2**32
FLAGS = {"1": ("t", "y", "yes", "on"), "0": ("f", "n", "no", "off")}
MARKS = string.whitespace + string.punctuation.replace("_", "") + "\xa0¡¿«»–—‘’“”„…\u3000、。，！？"
PRINTED = r"""(?s)\[[^\]]*\]|\{[^}]*\}|\(([^),]*,[^)]*)?\)|[\[{(]['"].*['"],?[\]})]"""
QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


def text_of(value, version):
    text = "" if value is None else str(value).strip(" ")
    if re.fullmatch(r"-?[0-9]+\.0+" if version == 1 else r"-?[0-9]+\.0*", text):
        return text.split(".")[0]
    if text.lower() in ("true", "false"):
        return text.lower() if version == 1 else str(int(text.lower() == "true"))
    if version == 1:
        return text
    if re.fullmatch(r"-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)(0?[0-9]|1[0-4])", text):
        return str(int(float(text))) if float(text).is_integer() else text
    return (
        text.lower()
        if re.fullmatch(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text)
        else text
    )


def flag_of(text):
    for digit, words in FLAGS.items():
        if any(text in (word, word.upper(), word.title()) for word in words):
            return digit
    return text


def items_of(value, field):
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if field["kind"] == "words":
        return re.split(f"[{re.escape(MARKS)}]", "".join(c.upper().lower() for c in value))
    if not field.get("separators"):
        return value.split(field["separator"]) if field["separator"] else [value]
    if not re.fullmatch(PRINTED, value.strip(" ")):
        return value.split(next((mark for mark in field["separators"] if mark in value), "\0"))
    body = value.strip(" ")[1:-1].replace("\n", " ")
    bare = re.sub(QUOTED, "", body)
    marks = "," + field["separators"] + ("" if bare.strip(" ") else " ")
    mark = re.escape(next((mark for mark in marks if mark in bare), ","))
    return [
        ast.literal_eval(quoted) if quoted else item
        for quoted, item in re.findall(rf" *(?:({QUOTED})|([^{mark}]+))", body)
        if item.strip(" ") not in ("None", "null", "NULL", "nan", "NaN", "<NA>")
    ]


def murmur(data, seed):
    return mmh3.hash(data, seed, signed=False)


def id_code(text, column):
    high, low = (murmur(text, murmur(column.strip().casefold(), n)) for n in (0, 1))
    return high << 16 | low >> 16


def pair_hash(a, b, seed):
    return murmur(struct.pack("<Q", a << 32 | b), seed)


def cross_code(a, b):
    return pair_hash(a >> 16, b >> 16, 0) << 16 | pair_hash(a % WORD, b % WORD, 1) >> 16


def features_of(field, fields, row):
    """A list of (code, value)."""
    kind, column = field["kind"], field["columns"][0]
    if kind == "cross":
        found, *others = (features_of(fields[name], fields, row) for name in field["columns"])
        for other in others:
            found = [(cross_code(a, b), x * y) for a, x in found for b, y in other]
        return found
    value = row[column]
    if kind == "id":
        text = text_of(value, field["hash_version"])
        return [(id_code(flag_of(text) if field.get("flag") else text, column), 1)]
    if kind in ("tags", "words"):
        texts = [text_of(item, field["hash_version"]) for item in items_of(value, field)]
        texts = [text for text in texts if text and text not in field.get("padding", ())]
        shares = {text: texts.count(text) * len(texts) ** -0.5 for text in texts}
        return [(id_code(text, column), x) for text, x in shares.items()]
    if value is None or value != value:
        return [] if kind == "value" else [(0, 1)]
    if kind == "value":
        return [(0, np.clip((value - field["center"]) / field["scale"], -10, 10))]
    if kind == "bins":
        return [(1 + len([edge for edge in field["edges"] if edge <= value]) << 41, 1)]
    time = value.astimezone(UTC)
    return [(1 + (time.hour if kind == "hour" else time.weekday()) << 41, 1)]


def predict(path, rows):
    with safe_open(path, "numpy") as file:
        spec = json.loads(file.metadata()["design"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    sizes, version = spec["sizes"], {"hash_version": spec["hash_version"]}
    fields = {field["name"]: field | version for field in spec["schema"]["fields"]}
    places = {key: place for place, key in enumerate(tensors["keys"].tolist())}
    known = {*places, *map(int, tensors.get("zero_keys", ()))}
    scales, rank = tensors.get("scales", np.ones((len(sizes), 2))), spec["rank"]
    width = 1 << (rank - 1).bit_length() if rank <= 16 else -(-rank // 16) * 16

    def key_of(f, code):
        key = f << 48 | ((code >> 16) * sizes[f] >> 32 if sizes[f] else code)
        return key if key in known else f << 48 | RARE

    def weights(key):
        if key not in places:
            return 0, np.zeros(tensors["factors"].shape[1])
        linear, factors = (tensors[n][places[key]].astype(float) for n in ("linear", "factors"))
        return linear * scales[key >> 48, 0], factors * scales[key >> 48, 1]

    def token(key):
        f, index = key >> 48, key & RARE
        return ((index if sizes[f] else index >> 16) + spec["salts"][f]) % WORD

    def pair(a, b):
        if spec["model"] == "poly2":
            low, high = sorted((token(a), token(b)))
            return weights(len(fields) << 48 | pair_hash(high, low, 0) * sizes[-1] >> 32)[0]
        f, g, left, right = a >> 48, b >> 48, weights(a)[1], weights(b)[1]
        if spec["model"] == "ffm":
            return left[g * width :][:width] @ right[f * width :][:width]
        groups = spec["groups"] or [n * (spec["model"] == "fwfm") for n in range(len(fields))]
        return tensors["meets"][groups[f], groups[g]] * (left @ right)

    for row in rows:
        found = [
            (key_of(f, code), x)
            for f, field in enumerate(fields.values())
            for code, x in features_of(field, fields, row)
        ]
        score = float(tensors["bias"][0]) + sum(weights(key)[0] * x for key, x in found)
        for (a, x), (b, y) in itertools.combinations(found, 2):
            score += pair(a, b) * x * y
        score = spec["label_shift"] + spec["label_scale"] * score
        if spec["loss"] == "logistic":
            yield 1 / (1 + math.exp(-score))
        elif spec["loss"] == "poisson":
            yield math.exp(min(score, 40))
        else:
            yield score
