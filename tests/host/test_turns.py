import multiprocessing

from lazyengine.host.turns import Turns


def test_a_fork_does_not_wait_for_a_turn_that_its_parent_holds():
    turns = Turns(1)

    def take():
        with turns.take():
            pass

    with turns.take():
        child = multiprocessing.get_context("fork").Process(target=take, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0
