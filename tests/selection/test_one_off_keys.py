from tests.support.traffic import agent_span, export


def test_keys_that_never_repeat_share_one_budget_also_across_a_flush(replica, caplog):
    sidecar = replica(budget=3)
    for numbers in (range(15), range(15, 30)):
        sidecar.take(export(agent_span(n, f"helper for {chr(0x4E00 + n)}") for n in numbers))
        sidecar.chooser.flush()
    assert len(sidecar.picks) == 3
    assert "give it a name that lasts" in caplog.text


def test_a_quiet_agent_is_trusted_from_its_second_window(replica):
    sidecar = replica(budget=1)
    for start in (0, 10):
        sidecar.take(export(agent_span(start + n, agent) for n, agent in enumerate(["one", "two", "three"])))
        sidecar.close_window()
    assert len(sidecar.picks) == 1 + 3
