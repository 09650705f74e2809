"""Cards and RAM by their names, as their makers rate them."""

import re
from typing import NamedTuple

from vram_estimator.units import GIB, InputError

# Each card's name, then the GiB and the GB/s of each of its variants, the most usual first.
# Where one name is sold with several speeds of memory, the usual lower one is given.
_CARDS = """
1050 ti 4/112; 1060 6/192 3/192 5/160; 1070 8/256; 1070 ti 8/256; 1080 8/320; 1080 ti 11/484; 1650 4/128;
1650 super 4/192; 1660 6/192; 1660 super 6/336; 1660 ti 6/288; 2060 6/336 12/336; 2060 super 8/448; 2070 8/448;
2070 super 8/448; 2080 8/448; 2080 super 8/496; 2080 ti 11/616; 3050 8/224 6/168; 3060 12/360 8/240; 3060 ti 8/448;
3070 8/448; 3070 ti 8/608; 3080 10/760 12/912; 3080 ti 12/912; 3090 24/936; 3090 ti 24/1008; 4060 8/272;
4060 ti 16/288 8/288; 4070 12/504; 4070 super 12/504; 4070 ti 12/504; 4070 ti super 16/672; 4080 16/717;
4080 super 16/736; 4090 24/1008; 5050 8/320; 5060 8/448; 5060 ti 16/448 8/448; 5070 12/672; 5070 ti 16/896; 5080 16/960;
5090 32/1792 24/1344;

1060 laptop 6/192; 1070 laptop 8/256; 1080 laptop 8/320; 1650 laptop 4/128; 1650 ti laptop 4/160; 1660 ti laptop 6/288;
2050 laptop 4/96; 2060 laptop 6/264; 2070 laptop 8/384; 2070 super laptop 8/352; 2080 laptop 8/384;
2080 super laptop 8/352; 3050 laptop 4/192 6/132; 3050 ti laptop 4/176; 3060 laptop 6/336; 3070 laptop 8/448;
3070 ti laptop 8/448; 3080 laptop 16/448 8/448; 3080 ti laptop 16/512; 4050 laptop 6/192; 4060 laptop 8/256;
4070 laptop 8/256; 4080 laptop 12/432; 4090 laptop 16/576; 5050 laptop 8/384; 5060 laptop 8/384; 5070 laptop 8/384;
5070 ti laptop 12/672; 5080 laptop 16/896; 5090 laptop 24/896; pro 3000 laptop 12/672;

titan rtx 24/672; quadro 4000 8/416; quadro 5000 16/448; quadro 6000 24/672; quadro 8000 48/672; a1000 8/192;
a2000 12/288 6/288; a4000 16/448; a4500 20/640; a5000 24/768; a5500 24/768; a6000 48/768; 2000 ada 16/224;
4000 ada 20/360; 4000 sff ada 20/280; 4500 ada 24/432; 5000 ada 32/576; 6000 ada 48/960; pro 2000 16/288;
pro 4000 24/672; pro 4000 sff 24/432; pro 4500 32/896; pro 5000 48/1344; pro 6000 96/1792; pro 6000 server 96/1597;
p4 8/192; p40 24/346; p100 16/732 12/549; v100 32/900 16/900; t4 16/320; a2 16/200; a10 24/600; a30 24/933; a40 48/696;
a100 80/1935 40/1555; l4 24/300; l40 48/864; l40s 48/864; h100 80/3350 94/3900; h100 pcie 80/2000; h200 141/4800;
gb10 128/273;

rx 570 4/224 8/224; rx 580 8/256; rx 590 8/256; vega 56 8/410; vega 64 8/484; radeon vii 16/1024; 5500 xt 8/224 4/224;
5600 xt 6/288; 5700 8/448; 5700 xt 8/448; 6400 4/128; 6500 xt 4/144; 6600 8/224; 6600 xt 8/256; 6650 xt 8/280;
6700 10/320; 6700 xt 12/384; 6750 xt 12/432; 6800 16/512; 6800 xt 16/512; 6900 xt 16/512; 6950 xt 16/576; 7600 8/288;
7600 xt 16/288; 7700 xt 12/432; 7800 xt 16/624; 7900 gre 16/576; 7900 xt 20/800; 7900 xtx 24/960; 9060 8/288;
9060 xt 16/320 8/320; 9070 16/640; 9070 gre 12/432; 9070 xt 16/640; 6600 laptop 8/224; 6700 laptop 10/320 8/224;
6800 laptop 12/384 8/256; 7600 laptop 8/256; 7600 xt laptop 8/288; 7700 laptop 8/288; 8060 laptop 128/256; w6800 32/512;
w7800 32/576 48/864; w7900 48/864; r9700 32/640; mi50 16/1024 32/1024; mi60 32/1024; mi100 32/1200; mi210 64/1600;

arc a40 6/192; a310 4/124; a380 6/186; a580 8/512; a750 8/512; a770 16/512 8/512; b570 10/380; b580 12/456;
b50 16/224; b60 24/456
"""
_VARIANT_WORDS = ("ti", "super", "xt", "xtx", "gre", "ada", "laptop")
_MOST_BYTES_PER_SECOND = 1e14
_BYTES_PER_TRANSFER, _USUAL_CHANNELS = 8, 2


class RatedCard(NamedTuple):
    size_bytes: int
    bytes_per_second: float


def _listed_cards() -> dict[frozenset[str], list[RatedCard]]:
    cards = {}
    for entry in _CARDS.split(";"):
        variants = re.findall(r"(\d+)/(\d+)", entry)
        words = frozenset(word for word in entry.split() if "/" not in word)
        cards[words] = [RatedCard(int(gib) * GIB, int(rate) * 1e9) for gib, rate in variants]
    return cards


_LISTED = _listed_cards()


def rated_card(name: str, size_bytes: int = 0) -> RatedCard | None:
    """As people or drivers name it: `rtx3060ti`, `RTX 4060 Ti 8GB`, `NVIDIA GeForce RTX 4070 Laptop GPU`."""
    text = name[:200].lower()
    # The Max-Q of an RTX PRO 6000 is a desktop card.
    text = re.sub(r"mobile|embedded|(?<!blackwell )max.q|(?:(?<=\d{4})m|(?<=[678]\d{3})s)\b", " laptop ", text)
    if stated := re.search(r"(?<![a-z\d])(\d{1,3}) ?gi?b?\b", text):
        text, size_bytes = text.replace(stated[0], " "), int(stated[1]) * GIB
    words = set(re.findall(r"[a-z]+\d+s?\b|\d+|[a-z]+", re.sub(r"([rg]tx|rx)(?=\d)", r"\1 ", text)))
    variant_words = words.intersection(_VARIANT_WORDS)
    if not (known := max((key for key in _LISTED if variant_words <= key <= words), key=len, default=None)):
        return None
    variants = _LISTED[known]
    card = min(variants, key=lambda each: abs(each.size_bytes - size_bytes)) if size_bytes else variants[0]
    return card._replace(size_bytes=size_bytes) if stated else card


def _stated_bandwidth(text: str) -> float | None:
    if not (found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d{1,6})?)\s*(?:([gt])i?b?(?:/s|ps)?)?\s*", text.lower())):
        return None
    bytes_per_second = float(found[1]) * (1e12 if found[2] == "t" else 1e9)
    return bytes_per_second if 0 < bytes_per_second <= _MOST_BYTES_PER_SECOND else None


def parse_gpu_speed(text: str) -> float:
    """A card's name or its bandwidth. A bare number that is a card's, such as 4090, means that card."""
    if found := (card.bytes_per_second if (card := rated_card(text)) and "/" not in text else _stated_bandwidth(text)):
        return found
    raise InputError(f"the card {text[:60]!r} is not known here; give its bandwidth, like 448GB/s")


def parse_ram_speed(text: str) -> float:
    """A bandwidth, or a kind such as `DDR5-6000`, which has two channels unless it ends like `x4`."""
    if kind := re.fullmatch(r"\s*(?:lp)?ddr\dx?[\s-]*([1-9]\d{2,4})\s*(?:x\s*([1-9]\d?))?\s*", text.lower()):
        return int(kind[1]) * 1e6 * _BYTES_PER_TRANSFER * int(kind[2] or _USUAL_CHANNELS)
    if found := _stated_bandwidth(text):
        return found
    raise InputError(f"{text[:60]!r} is no speed of RAM; write it like DDR5-6000, DDR4-3200x4 or 80GB/s")
