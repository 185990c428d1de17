"""What is masked, and what is left readable."""

import json
import random
import re
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oncegate.wire import redact as module
from oncegate.wire.redact import MASK, Redactor

SECRET = 'Zq7/"p+w ü&K3y-value'
BODY = "Zq7" * 8
KNOWING = Redactor()
KNOWING.remember(SECRET)
redact, excerpt, redact_json = KNOWING.redact, KNOWING.excerpt, KNOWING.redact_json


@pytest.mark.parametrize(
    "spelling", [SECRET, json.dumps(SECRET)[1:-1], quote(SECRET, safe=""), quote(SECRET)]
)
def test_a_known_value_is_masked_in_each_spelling(spelling):
    assert redact(f"sent {spelling} twice: {spelling}") == f"sent {MASK} twice: {MASK}"


@pytest.mark.parametrize(
    "shape",
    [
        "Authorization: Bearer {}",
        "https://user:{}@crm.test/",
        "/mcp?api_key={}&page=2",
        '{{"client_secret": "{}"}}',
        "eyJ{0}.{0}.{0}",
        "Bearer {}",
        "AIza{0}{0}",
        "ghp_{}",
        "glpat-{}",
        "oga_{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n",
    ],
)
def test_a_token_is_masked_by_its_shape(shape):
    assert "Zq7" not in redact(f"refused: {shape.format(BODY)}")


@pytest.mark.parametrize("key", ["AKIA" + "Q7" * 8, "ASIA" + "Q7" * 8])
def test_an_aws_key_is_masked_where_it_stands_alone(key):
    assert redact(key) == MASK


@pytest.mark.parametrize("form", ["{}={}", "{}: {}", '{{"{}":"{}"}}'])
@pytest.mark.parametrize(
    "name",
    ["Authorization", "cookie", "passwd", "SECRET", "apikey", "privateKey", "signature", "token"],
)
def test_a_value_is_masked_by_its_name(name, form):
    assert redact(form.format(name, BODY)) == form.format(name, MASK)


@pytest.mark.parametrize(
    "text",
    ["Bearer authentication is required", "the token has expired", '{"progressToken": "p-1"}', "task-12"],
)
def test_ordinary_words_are_left(text):
    assert redact(text) == text


@pytest.mark.parametrize("unit", ["token=", "Bearer ", "://a:", "eyJaaaaaa.", "secret: ", '"\\', "sk-"])
def test_a_long_run_of_near_misses_ends(unit):
    """A pattern that backtracks would run into the test's timeout."""
    assert redact(unit * 100_000 + f" {SECRET}").endswith(MASK)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.text(st.sampled_from("aé😀\n\0\ud83d"), max_size=30), st.integers(6, len(SECRET)), st.integers(5, 80)
)
def test_an_excerpt_fits_its_limit_and_shows_no_start_of_a_secret(before, kept, limit):
    shown = excerpt(before + SECRET[:kept], limit, cut=True)
    assert len(shown.encode()) <= limit and shown.isprintable() and "Z" not in shown


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("length", range(1, len(SECRET)))
def test_a_right_guess_at_a_secrets_start_is_treated_like_a_wrong_one(length, cut):
    right = "." * 100 + SECRET[:length]
    wrong = right[:-1] + "#"
    assert redact(right) == right
    assert len(excerpt(right, 200, cut=cut)) == len(excerpt(wrong, 200, cut=cut)) > 0


def test_secrets_that_shorten_a_long_text_do_not_bring_a_cut_one_into_view():
    for pad in range(len(SECRET)):
        assert "Z" not in excerpt("." * pad + SECRET * 2000, 17_000)


def test_the_quick_look_for_hints_lets_nothing_through_that_would_be_masked(monkeypatch):
    starts = (
        "://u: Bearer~ Basic~ eyJaaaaaa.aaaaaa. AKIA ASIA AIza sk- sk_live_ rk_test_ ghp_ ghr_ "
        "github_pat_ glpat- xoxb- og_ ogr_ -----BEGIN~PRIVATE~KEY----- AUTHORIZATION Cookie passwd password "
        "\u017fecret api-key accessKey private_key s\u0131gnature token pagetoken plain"
    )
    chance, texts = random.Random(1), []
    for start in starts.split():
        for middle in ("", "=", ": ", '":"'):
            for end in ("Q7" * 8, "Q7" * 16 + "@", "known-value"):
                before = chance.choice(["", "", "a ", "\\n"])
                text = f"{before}{start.replace('~', ' ')}{middle}{end}"
                texts.append(f'{{"{text}}}"}}' if middle == '":"' else f'["{text}"]')
    texts.append('["\\u0073k-aaaaaaaaaaaaaaaa"]')

    def masked():
        return [
            (module.redact(t, ["known-value"]), module.redact_json(t.encode(), ["known-value"]))
            for t in texts
        ]

    quickly = masked()
    monkeypatch.setattr(module, "_HINT", re.compile(""))
    assert quickly == masked()


def test_json_stays_valid_and_keeps_its_numbers():
    text = '{"n":1.10,"password" : "hunter","list":[%s,"\\ud83d"]}' % json.dumps(SECRET)  # noqa: UP031
    assert (
        redact_json(text.encode()) == b'{"n":1.10,"password" : "[redacted]","list":["[redacted]","\\ud83d"]}'
    )
