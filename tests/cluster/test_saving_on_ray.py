import time

import pytest

import agentrl
from agentrl.store.folder import RunFolder


def test_a_checkpoint_under_way_outlasts_the_ranks_next_failure(recipe, tmp_path):
    def fragile(tokens):
        """It runs on the ranks, where it makes the disk slow, and fails in step 3."""
        from agentrl.trainer.state_writing import _RankFile

        if not hasattr(_RankFile, "fast"):
            _RankFile.fast = _RankFile.close
            _RankFile.close = lambda file: time.sleep(2) or file.fast()
        assert (tokens.columns["step"] < 3).all()
        return -tokens.ratio * tokens.advantages

    recipe["trainer"]["parallel"], recipe["loss"] = {"fsdp": 2}, {"policy": fragile}
    recipe["run"] |= {"steps": 4, "save_every": 1}
    with (
        pytest.raises(agentrl.InputError, match="raised AssertionError"),
        agentrl.Session(recipe, eval={"tasks": 0}) as session,
    ):
        while True:
            session.credit(groups := session.rollout())
            for turn in (turn for group in groups for episode in group for turn in episode.turns):
                turn.columns["step"] = [session.step + 1] * len(turn.sampled_ids)
            session.update(groups)
    checkpoints = RunFolder(tmp_path / "run").checkpoints
    assert [checkpoints.whole(step).step for step in checkpoints.steps()] == [1, 2]
