import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.sampling.tokens import tokenize


def tokens(text):
    return set(tokenize([text]).hashes.tolist())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Where is my KEY?!", "where is my key"),
        ("ｋｅｙ Straße", "key STRASSE"),
        ("collected", "collections"),
        ("flat 12b on 2026-03-01T10:00:00Z", "flat on"),
        ("visit 6f1c2a9e-dead-beef-cafe-0123456789ab", "visit"),
        ("held " + "a" * 41, "held"),
    ],
)
def test_case_width_endings_and_ids_make_no_difference(one, other):
    assert tokens(one) == tokens(other) != set()


@pytest.mark.parametrize(
    ("word", "sentence"),
    [
        ("駐車場", "来客用の駐車場はありますか"),
        ("停车位", "请问有访客停车位吗"),
        ("주차장", "방문객 주차장이 있나요"),
        ("ที่จอดรถ", "มีที่จอดรถไหม"),
        ("парковка", "Где парковка?"),
        ("🔑", "lost🔑again"),
    ],
)
def test_a_word_is_found_within_a_sentence_of_any_script(word, sentence):
    assert set() < tokens(word) < tokens(sentence)


@settings(max_examples=60)
@given(st.lists(st.text(st.characters(exclude_categories=()), max_size=30), min_size=1, max_size=6))
def test_a_text_has_the_same_tokens_in_any_batch(texts):
    batch = tokenize(texts)
    assert [set(batch.hashes[batch.owners == i].tolist()) for i in range(len(texts))] == [*map(tokens, texts)]
