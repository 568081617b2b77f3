"""Jobs on several threads."""

import threading
import time

PATIENCE = 60  # seconds, after which a test fails and does not hang


def on_threads(*jobs):
    """Each job's result. One that hangs fails the test and does not hold up the process."""
    results = {}
    calls = [lambda i=i: results.update({i: jobs[i]()}) for i in range(len(jobs))]
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    deadline = time.monotonic() + 4 * PATIENCE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    assert len(results) == len(jobs)
    return [results[i] for i in range(len(jobs))]
