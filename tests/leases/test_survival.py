"""What a lease can do to a call. The cases are in scenarios/."""


def test_renewals_cancels_kills_and_many_workers(scenarios):
    scenarios("renewal", "cancel", "kills", "workers", "guided", "families", "speculation")
