import pytest

from vram_estimator import InputError, Settings, parse_size, parse_tokens


@pytest.mark.parametrize("text", ["8GB", "8 GiB", " 8g ", "8.0gb", "8192MiB", "8,192 MB", "8589934592", "8589934592 B"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 8 << 30


@pytest.mark.parametrize("text", ["32k", "32K", " 32 k", "32768", "32,768", "32_768"])
def test_token_counts_as_people_type_them(text):
    assert parse_tokens(text) == 32768


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "7,5 GB", "8 gigs", "1e9", "9" * 5000, "8GB" + " " * 100 + "x"])
def test_what_is_not_a_size(text):
    with pytest.raises(InputError, match="is not a size"):
        parse_size(text)


def test_a_small_number_needs_a_unit():
    with pytest.raises(InputError, match="such as 8GB"):
        parse_size("8")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"context": 0}, "context"),
        ({"kv_cache_type": "q5"}, "f16, q8_0 or q4_0"),
        ({"ollama_version": "new"}, "0.24.0"),
    ],
)
def test_bad_settings_name_their_cause(setting, cause):
    with pytest.raises(InputError, match=cause):
        Settings(**setting)


@pytest.mark.parametrize(
    ("parse", "text"), [(parse_tokens, "8.192"), (parse_size, "8.192MB"), (parse_size, "1.024 MiB")]
)
def test_a_dot_that_may_mark_thousands_gets_a_message(parse, text):
    with pytest.raises(InputError, match="ambiguous"):
        parse(text)


def test_decimals_that_can_mean_one_thing_only():
    assert (parse_size("7.125GB"), parse_tokens("1.5k"), parse_tokens("8192.0")) == (7296 << 20, 1536, 8192)
    with pytest.raises(InputError, match="not a token count"):
        parse_tokens("8.5")
