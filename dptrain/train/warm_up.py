"""Before the first step: settling on the form in which the model is trained, and compiling it."""

from dptrain.train.lesson import Lesson
from dptrain.train.run import Run
from dptrain.train.tabulation import Tabulation


def warm_up(run: Run) -> None:
    learner, sampler = run.learner, run.training
    probe, best, edges, share = None, (False, -1), 0.0, 0.0
    with run.ranks.together():
        for frames, chance in sampler.typical_batches():
            lesson = learner.lesson(frames)
            size = int(lesson.batch.graph.lists[0].live.sum())
            edges, share = edges + chance * size, share + chance
            # Checks are made on the batch that tells most: one with labels, and with many edges.
            if (merit := (any(lesson.counts), size)) > best:
                probe, best = lesson, merit
    assert probe is not None

    if not run.config.training.enable_tabulation:
        learner.table = Tabulation()
    elif not learner.table.checks and all(best) and share:
        learner.table = Tabulation.suited_to(learner.model, edges / share)
        if learner.table.points:
            learner.tune_table(probe, run.config.learning_rate.start_lr)
    compile_in_turn(run, probe)


def compile_in_turn(run: Run, probe: Lesson) -> None:
    """On CPUs, one process of each node compiles for the others. A program for a GPU serves that one only."""
    compiles = run.ranks.job.local_rank == 0 or run.ranks.device.type != "cpu"
    for first in (True, False):
        with run.ranks.together():
            if first == compiles:
                run.learner.compile(probe)
