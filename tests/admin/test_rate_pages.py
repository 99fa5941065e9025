from otel_eval_forwarder.results.reviews import review
from tests.results.history import HOUR, NOON, NOW, add_round, label, many


def test_a_change_of_criteria_is_marked_and_nothing_of_the_earlier_ones_is_carried_over(ledger, serve):
    before = many(4, "fail", criteria={"rubric_version": "a", "rubric": "Is it short?"})
    add_round(ledger, before, start=NOON - 3 * HOUR)
    with ledger.write() as db:
        review(db, before[0].trace_id, "pass", now=NOW)
    add_round(ledger, many(4, "pass", criteria={"rubric_version": "b", "rubric": "Is it <b>kind</b>?"}))
    admin = serve()
    view, page = admin.get("/api/agent", agent="shop").json, admin.get("/agent", agent="shop").text
    assert (view["failing"]["total"], view["agreement"]) == (0, [])
    current, earlier = page.split("earlier criteria")
    assert ">criteria changed</text>" in current
    assert current.count('<circle class="point"') == 1
    assert "Is it &lt;b&gt;kind&lt;/b&gt;?" in current
    assert "Is it short?" in earlier


def test_a_label_whose_values_differ_is_marked_and_can_be_compared(ledger, serve):
    small = "<i>small</i>"
    chosen = many(30, "pass", labels={"model": "big"}) + many(10, "fail", labels={"model": small})
    labels = [
        label("", "", 1000, weight=4000, valid_weight=4000),
        label("model", "big", 850),
        label("model", small, 150),
    ]
    add_round(ledger, chosen, valid=1000, labels=labels)
    admin = serve()
    page, compared = (
        admin.get("/agent", agent="shop").text,
        admin.get("/compare", agent="shop", by="model").text,
    )
    for words in (
        "passes less often",
        "by=model",
        "1,000 turns came, of about 4,000",
        "pass every evaluator",
    ):
        assert words in page
    assert "worse with model &lt;i&gt;small" in compared
    assert small not in page + compared
    assert admin.get("/compare", agent="shop", by="colour").status == 400
