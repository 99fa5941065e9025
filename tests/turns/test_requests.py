"""What counts as the user's request."""

import pytest

from tests.turns.builders import ANSWERED, ASKED, QUESTION, agent, call, result, summary, text, turn_of

PICTURE = {"type": "blob", "modality": "image", "content": "iVBORw=="}
REMINDER = "<system-reminder>\nThe to-do list is empty.\n</system-reminder>"
SUPPLIED = [
    REMINDER,
    "## Memories\nThe user lives in Oslo.",
    "Here are some relevant documents:\nOrders ship on Mondays.",
    "Use the following pieces of context to answer.\n\nOrders ship on Mondays.",
    "Context: orders ship on Mondays.",
    "<documents>\n<document>Orders ship on Mondays.</document>\n</documents>",
    "[1] Orders ship on Mondays.\n[2] Returns are free.",
    "[System] You have two steps left.",
    "Reminder: answer in French.",
    "# 参考資料\n注文は月曜日に発送されます。",
    "## Additional Context\nQ: When do orders ship?",
    "Source 1 (handbook.pdf): orders ship on Mondays.",
    "Kontext: Bestellungen gehen montags raus.",
    "Documentos recuperados:\n1. Los lunes.",
    "以下は検索結果です。\n注文は月曜日に発送されます。",
]


def user(*contents):
    return {
        "role": "user",
        "parts": [text("user", c)["parts"][0] if isinstance(c, str) else c for c in contents],
    }


@pytest.mark.parametrize("supplied", SUPPLIED)
@pytest.mark.parametrize(
    "arrange",
    [
        lambda supplied: [*ASKED, user(supplied)],
        lambda supplied: [user(supplied), *ASKED],
        lambda supplied: [*ASKED, user(supplied), user(supplied)],
        lambda supplied: [*ASKED, call(), result(), user(supplied)],
        lambda supplied: [user(QUESTION, supplied)],
        lambda supplied: [user(supplied, QUESTION)],
    ],
    ids=["after", "before", "twice", "after a tool", "later part", "earlier part"],
)
def test_supplied_material_is_not_the_request(supplied, arrange):
    assert summary(agent([text("user", "Hi"), *ANSWERED, *arrange(supplied)])).user_text == QUESTION


@pytest.mark.parametrize("inputs", [[*ASKED, user(SUPPLIED[2])], [user(QUESTION, SUPPLIED[2])]])
def test_the_judge_still_sees_it(inputs):
    turn = turn_of(agent([text("system", "Be brief."), *inputs]))
    assert (turn.instructions, turn.passages) == ("Be brief.", (SUPPLIED[2],))


@pytest.mark.parametrize(
    "inputs",
    [
        [user(f"{QUESTION}\n{REMINDER}")],
        [*ASKED, text("assistant", "Let me think."), user(REMINDER)],
        [*ASKED, call(), result(), user("This is file 1c8566:", PICTURE)],
        [*ASKED, call(), result(), user(PICTURE)],
        [*ASKED, call(), user({"type": "function_approval_response", "approved": True})],
        [*ASKED, user("Taustatiedot:\nTilaukset lähetetään maanantaisin.")],
        [*ASKED, user("You have two steps left. Do not mention this to the user.")],
        [*ASKED, call(), result(), user("Das Werkzeug lieferte dieses Bild:")],
        [*ASKED, call(), result(), user("Now give your final answer.")],
        [*ASKED, text("assistant", "May I?"), user({"type": "tool-approval-response", "approved": True})],
    ],
    ids=[
        "inline reminder",
        "nudge",
        "caption",
        "tool's picture",
        "approval",
        "heading in any language",
        "notice",
        "caption alone",
        "prompting",
        "approval after words",
    ],
)
def test_what_a_harness_says_is_not_the_request(inputs):
    assert summary(agent(inputs)).user_text == QUESTION


@pytest.mark.parametrize(
    ("earlier", "own"),
    [
        *(([], supplied) for supplied in SUPPLIED),
        ([*ASKED, *ANSWERED], "Context: I moved last week."),
        ([*ASKED, *ANSWERED], "## Notes\nSummarise these."),
        (ASKED, "Actually, cancel it."),
        (ASKED, "Translate this:\nBonjour"),
        (ASKED, "Context: I moved.\nCan you reroute it?"),
        ([user(SUPPLIED[1])], "<user_query>Cancel it</user_query>"),
        ([*ASKED, call(), result()], "Now add these:\nTwo reams of paper and a stapler."),
        ([*ASKED, call(), result()], "Thanks, now cancel it."),
    ],
)
def test_the_users_own_words_are_not_passed_over(earlier, own):
    assert summary(agent([*earlier, user(own)])).user_text == own


def test_a_request_with_a_heading_is_kept_beside_a_passage():
    request = "Shorten this:\nWe regret that your order is late."
    for inputs in ([user(request), user(SUPPLIED[2])], [user(SUPPLIED[2]), user(request)]):
        assert summary(agent(inputs)).user_text == request
