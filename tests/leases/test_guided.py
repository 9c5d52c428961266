"""The cases are in scenarios/."""


def test_guided_answers_and_astream_in_real_workers(scenarios):
    scenarios("guided")
