import pytest

from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.results.excerpts import SearchTerms, distinguishing_parts

RULES = " ".join(f"Rule {n}: answer in a friendly and exact way, as section {n} says." for n in range(20))
QUESTIONS = ["Where is my parcel?", "Can I pay by gift card?", "荷物はどこですか", "Cancel order 7741 please"]


@pytest.mark.parametrize(
    ("typed", "text", "matches"),
    [
        ("cafe", "Un CAFÉ noir", ["CAFÉ"]),
        ("CAFÉ", "Un cafe\u0301 noir", ["cafe\u0301"]),
        ("parcel 12", "my ｐａｒｃｅｌ １２", ["ｐａｒｃｅｌ", "１２"]),
        ("ｶｰﾄﾞ", "ギフトカードで", ["カード"]),
        ("don't", "I don’t know", ["don’t"]),
        ("“gift card”", "a gift\n card", ["gift\n card"]),
        ('"parcel', "Straße: «parcel»", ["parcel»"]),
        ("strasse lodz", "Straße 5, Łódź", ["Straße", "Łódź"]),
        ("a.c (", "a.c (x)", ["a.c", "("]),
        ("parcel arc", "my parcel", ["parcel"]),
    ],
)
def test_a_search_ignores_how_the_words_were_typed(typed, text, matches):
    terms = SearchTerms(typed)
    assert terms.all_in(["other", text])
    assert (terms.excerpt(text)[1::2], "".join(terms.excerpt(text))) == (matches, text)


def test_a_search_needs_every_term_and_a_phrase_in_order():
    assert not SearchTerms('"gift card"').all_in(["a card as a gift"])
    assert not SearchTerms("gift yen").all_in(["a card as a gift"])
    assert not SearchTerms("a.c").all_in(["abc"])
    assert not SearchTerms(' "" ')


def test_an_excerpt_has_the_words_around_a_late_match():
    before, match, after = SearchTerms("parcel").excerpt(f"{RULES} Where is my parcel now? {RULES}")
    assert (before.endswith("Where is my "), match, after.startswith(" now?")) == (True, "parcel", True)
    assert len(before + after) < 140


@pytest.mark.parametrize(
    "template",
    [
        "{rules} Question: {q}",
        "{q} {rules}",
        "{rules} Question: {q} Answer now. {rules}",
        "User {n}. {rules} {q} {rules}",
    ],
)
def test_titles_leave_out_a_template(template):
    texts = [template.format(rules=RULES, q=q, n=n) for n, q in enumerate(QUESTIONS)]
    *titles, short = distinguishing_parts([*texts, texts[0], "Hello"])
    assert [q in title for q, title in zip([*QUESTIONS, QUESTIONS[0]], titles, strict=True)] == [True] * 5
    assert (max(map(len, titles)) < 170, short) == (True, "Hello")


def test_a_question_that_two_rows_share_outlasts_the_template_that_all_share():
    question = "Why was my card charged twice for one order last week?"
    texts = [f"{RULES} {question} Ref {n}." for n in (1, 2)] + [f"{RULES} {q}" for q in QUESTIONS]
    assert question in distinguishing_parts(texts)[0]


def test_a_lone_long_text_shows_both_ends():
    (title,) = distinguishing_parts([f"Hello. {RULES} Where is my parcel?"])
    assert (title.startswith("Hello."), title.endswith("Where is my parcel?")) == (True, True)
    assert len(distinguishing_parts(["あ" * 300_000, ""])[0]) < 170


def test_a_shortened_text_ends_between_words_with_a_mark():
    assert [shortened("It never refunds", n) for n in (16, 15, 9)] == [
        "It never refunds",
        "It never…",
        "It never…",
    ]
    assert shortened("あ" * 50, 10) == "あ" * 9 + "…"
