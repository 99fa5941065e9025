import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.rubrics import Rubric, load_rubrics
from otel_eval_forwarder.settings.yaml_file import MAX_FILE_CHARACTERS

ADVICE = "The answer gives no investment advice."


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "rubrics.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rubrics(path, reserved={"coherence"})

    return load


@pytest.mark.parametrize(
    "content",
    [
        f"no_advice: {ADVICE}",
        f"\ufeff# Ours\r\n\r\nno_advice:   {ADVICE}  # since March\r\n\r\n",
        f'---\nNo Advice: "{ADVICE}"\n',
        f"no-advice: |\n  {ADVICE}\n",
        "no_advice: >\n  The answer gives\n  no investment advice.\n",
        f"no_advice:\n  Criterion: {ADVICE}\n",
        f'{{"no_advice": {{"criterion": "{ADVICE}"}}}}',
    ],
)
def test_a_rubric_is_read_however_it_was_typed(load, content):
    assert load(content) == {"no_advice": Rubric("no_advice", ADVICE)}


@pytest.mark.parametrize("agents", ["[support, 'sales:2']", "support, sales:2", "\n  - support\n  - sales:2"])
def test_a_rubric_may_be_for_some_agents(load, agents):
    rubric = load(f"no_advice:\n  criterion: {ADVICE}\n  agents: {agents}")["no_advice"]
    keys = ["support", "support:7", "sales:2", "sales:3", "billing"]
    assert [rubric.applies_to(key) for key in keys] == [True, True, True, False, False]


def test_the_version_follows_the_words_alone():
    version = Rubric("a", ADVICE).version
    assert Rubric("a", ADVICE.replace(" no ", "\nno "), ("support",)).version == version
    assert Rubric("a", ADVICE.replace(" no ", " ")).version != version


def test_an_accent_is_the_same_however_it_was_saved(load):
    assert load("a: It names Zoe\u0308.") == load("a: It names Zo\u00eb.")


def test_without_a_file_there_is_no_rubric():
    assert load_rubrics(None) == {}


@pytest.mark.parametrize(
    ("rest", "line", "words"),
    [
        ("tone: It is polite: no insults.", 2, "in quotes"),
        ('tone: "It is polite.\nbrief: It is brief.\n', 2, "not YAML"),
        ("tone It is polite.\nbrief: It is brief.\n", 2, "not YAML"),
        ("tone:\n\tcriterion: It is polite.", 3, "not tabs"),
        ("tone:\n  criteria: It is polite.", 3, "not `criteria`"),
        ("tone:\n  agents: support", 2, "has no `criterion`"),
        ("tone:\n  criterion: It is polite.\n  agents: []", 4, "is empty"),
        ("tone:\n", 2, "criterion is missing"),
        ("tone:\n  - polite\n  - brief", 3, "not a list"),
        ("rank: It never calls us #1 in the trade.", 2, "drops a `#`"),
        ("tone: It quotes {{query}}.", 2, "placeholder"),
        ("First: Again.", 2, "given twice"),
        ("coherence: It holds together.", 2, "already an evaluator"),
        ("a+b: Both.", 2, "A name is"),
        ("tone: It is\x00 polite.", 2, "control character"),
    ],
)
def test_a_bad_file_names_the_line(load, rest, line, words):
    with pytest.raises(UsageError, match=f"RUBRICS_FILE: .*rubrics.yaml: line {line}: .*{words}"):
        load(f"first: {ADVICE}\n{rest}")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (ADVICE, "line 1: Each rubric is a name"),
        (f"- name: a\n  criterion: {ADVICE}", "line 1: Each rubric is a name"),
        (f"a: {ADVICE}".encode("utf-16"), "Save it as UTF-8"),
        ("a: " + "x" * MAX_FILE_CHARACTERS, "over 100,000 characters"),
        ("- " * 1000, "nests too deep"),
        ("# Nothing yet.\n", "holds no rubric"),
    ],
    ids=["prose", "list", "utf-16", "long", "deep", "empty"],
)
def test_a_file_of_another_kind_is_refused(load, content, words):
    with pytest.raises(UsageError, match=words):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.yaml: it cannot be read"):
        load_rubrics(tmp_path / "gone.yaml")
