"""How the ranks agree on each step without waiting for each other.

Before a step, each rank has to know the others' counts of labels, their requests to stop or save, the state
of their tables, and whether they could read their batches. All of that is one short message on the host. It
is sent one step ahead, and travels while that step is computed. So batches are read a step ahead too, and a
request takes effect a step after it is made.
"""

from typing import NamedTuple

from dptrain.errors import UserError
from dptrain.stop import REASONS
from dptrain.train.distributed import Gathering, Ranks
from dptrain.train.loader import Loader, LoaderState
from dptrain.train.table import TableSummary, Tabulation
from dptrain.train.task import LabelledBatch, Task

# A request to stop travels between the ranks as its index in this.
_STOP_CODES = (None, *REASONS)


class Requests(NamedTuple):
    """What a rank asks all ranks to do before a step.

    Attributes:
        stop: Why the run should stop, as one of `stop.REASONS`; None if it should go on.
        save: Whether a checkpoint is due because of the time.
    """

    stop: str | None = None
    save: bool = False


class StepInput(NamedTuple):
    """What the ranks have agreed on before a step.

    Attributes:
        batches: This rank's batches.
        total_counts: The sum of the `counts` of all ranks' batches.
        after: The place in the data once the batches are used.
        requests: What any of the ranks has asked for.
        has_failed: Whether any rank could not read its batches.
        failure: The reason, if this is such a rank.
    """

    task: Task
    batches: list[LabelledBatch]
    total_counts: list[float]
    after: LoaderState
    requests: Requests
    has_failed: bool
    failure: Exception | None


class Agreement:
    """Gives the input of each step. Every rank has one, and calls `next_step` and `send_ahead` in turn."""

    def __init__(self, loader: Loader, table: Tabulation, ranks: Ranks) -> None:
        self._loader = loader
        self._table = table
        self._ranks = ranks
        # The step after the present one as this rank alone sees it, and the message that tells the others.
        self._proposal: StepInput | None = None
        self._message: Gathering | None = None

    def next_step(self, requests: Requests, steps_left: int) -> StepInput:
        """Return the input of the next step, and give all ranks the same table.

        Args:
            requests: This rank's. With several ranks they count for the step after this one.
            steps_left: How many steps the run may still take. No batch is read for any beyond those.
        """
        if self._ranks.size == 1:
            return self._propose(requests, reads_batches=steps_left > 0)
        if self._proposal is None:  # nothing has gone ahead of a job's first step
            self._proposal = self._propose(requests, reads_batches=steps_left > 0)
        self.send_ahead()
        own = self._proposal
        assert self._message is not None
        agreed = self._merge(own, self._message)
        if agreed.requests.save:  # the checkpoint that follows also answers this rank's present request
            requests = requests._replace(save=False)
        self._message = None
        self._proposal = self._propose(requests, reads_batches=steps_left > 1 and not agreed.requests.stop)
        return agreed

    def send_ahead(self) -> None:
        """Send the message for the step after the present one, unless it is on its way already.

        The message holds the table, so call this only once the present step can no longer change that.
        """
        own = self._proposal
        if own is None or self._message is not None:
            return
        flags = [own.has_failed, _STOP_CODES.index(own.requests.stop), own.requests.save]
        self._message = self._ranks.start_all_gather([*flags, *self._table.summary(), *own.total_counts])

    def _propose(self, requests: Requests, *, reads_batches: bool) -> StepInput:
        """Draw a step, and return its input as it would be if there were no other rank."""
        pending = self._loader.next_step()
        batches = []
        failure = None
        try:
            if reads_batches:
                batches = pending.read()
        except (UserError, OSError) as error:
            failure = error
        n_terms = len(pending.task.loss.terms)
        counts = [sum((batch.counts[term] for batch in batches), 0.0) for term in range(n_terms)]
        return StepInput(pending.task, batches, counts, pending.after, requests, failure is not None, failure)

    def _merge(self, own: StepInput, message: Gathering) -> StepInput:
        """Complete this rank's proposal with what the others have sent."""
        widths = [3, len(TableSummary._fields), len(own.total_counts)]
        flags, summaries, counts = self._ranks.finish_all_gather(message).split(widths, dim=1)
        has_failed, stop_code, save = flags.amax(0).tolist()
        self._table.agree(summaries, own.task.view)
        return own._replace(
            total_counts=counts.sum(0).tolist(),
            requests=Requests(stop=_STOP_CODES[int(stop_code)], save=bool(save)),
            has_failed=bool(has_failed),
        )
