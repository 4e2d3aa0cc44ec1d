"""Seeded mixtures of faults, for the soak test."""

import contextlib
import signal
import time

# Each kind of outage has the arguments of `xrcm-sim fault` that begin it, and those that end it.
OUTAGES = {
    "daemon down": (["stop-daemon", "--kill"], ["start-daemon"]),
    "partition": (["partition"], ["heal"]),
    "resetting partition": (["partition", "--reset"], ["heal"]),
    "port flap": (["port-down"], ["port-up"]),
    "fabric cut": (["fabric-cut"], ["fabric-heal"]),
}
MISHAPS = ["change-address", "lose-ack", "lose-tail", "break-streams"]
KINDS = [*OUTAGES, *MISHAPS, "stopped rank"]


class Faults:
    """Which faults come, where and when depends only on `dice`. What they interrupt does not."""

    def __init__(self, cluster, dice):
        self.cluster, self.dice = cluster, dice
        self.count = 0
        self.history = []
        self._start = time.monotonic()
        self._deck = []

    def note(self, text):
        self.history.append(f"{time.monotonic() - self._start:8.2f} s  {text}")

    def run_mixture(self, ranks, at_most, midway=lambda: None):
        """Up to four faults that overlap, and have all ended on return. `ranks` are pidfds."""
        steps, endings = [], set()
        for _ in range(min(at_most, self.dice.randint(1, 4))):
            kind = self._draw_kind()
            begin = self.dice.uniform(0, 0.15)
            # Mostly brief, but some outlast the device's retries and the first pauses of a repair.
            end = begin + self.dice.uniform(0, 3 if self.dice.random() < 0.03 else 0.25)
            node, rank = self.dice.choice(self.cluster.nodes), self.dice.randrange(len(ranks))
            if kind in MISHAPS:
                steps.append((begin, self._fault, [kind], node))
            elif kind == "stopped rank":
                steps += [(begin, self._signal, ranks, rank, signal.SIGSTOP),
                          (end, self._signal, ranks, rank, signal.SIGCONT)]
            else:
                first, last = OUTAGES[kind]
                if (last[0], node) in endings:  # That node has this outage already.
                    continue
                endings.add((last[0], node))
                steps += [(begin, self._fault, first, node), (end, self._fault, last, node)]
            self.count += 1
        steps.append((self.dice.uniform(0, 0.15), midway))

        start = time.monotonic()
        for when, action, *arguments in sorted(steps, key=lambda step: step[0]):
            time.sleep(max(0, start + when - time.monotonic()))
            action(*arguments)

    def _draw_kind(self):
        """As from a deck of cards, so that even a short run has every kind."""
        if not self._deck:
            self._deck = self.dice.sample(KINDS * 2, 2 * len(KINDS))
        return self._deck.pop()

    def _fault(self, words, node):
        self.note(" ".join([*words, node]))
        self.cluster.sim("fault", words[0], node, *words[1:])

    def _signal(self, ranks, rank, number):
        self.note(f"{number.name} rank {rank}")
        with contextlib.suppress(ProcessLookupError):  # The job may be ending.
            signal.pidfd_send_signal(ranks[rank], number)
