"""A runner job: one use of GitHub's own runner, on leased devices.

Its `Assignment` has `runner` set, and no workflow. Which of GitHub's jobs it will get is not known
yet, so `contexts["github"]["repository"]` holds the scale set's scope, and `timeout_minutes`, which
includes the time spent idle, is only a backstop.

    worker                                       hub
    fetches image and runner, gets its lease
    POST /v1/attempts/TICKET/runner         ──▶  registers a runner; answers `RunnerConfig`
    PUT  /v1/attempts/TICKET/runner         ──▶  `TakenJob`: may it run here?
    ends with a `Result`                    ──▶  removes the registration, however it ended

One config, one start. A worker repeats the POST only if it got no answer, so the hub then removes
the runner that it registered before, and registers another. A 5xx is retried; a 4xx fails the job.

A 403 to the PUT says that the job may not use the profile. No step runs before that answer,
however long the hub is away.

To retire an idle runner, the hub removes it on the server, and only then sends a `Cancel`. A
`Cancel` that finds the runner busy shuts it down, which GitHub shows as a failed job.

| What happened                                           | `Result.state` | `cause`     |
|---------------------------------------------------------|----------------|-------------|
| The job passed                                          | succeeded      |             |
| The job failed                                          | failed         | `step`      |
| The job was cancelled, on GitHub or here                | cancelled      | `cancelled` |
| The runner was retired, or left, without a job          | cancelled      | `cancelled` |
| It could not be fetched, never connected, or is too old | failed         | `runner`    |

The other causes mean what they do for any job. A job's own code can forge what the runner prints,
so where GitHub's messages say something else, they are right.
"""

from typing import Annotated

from pydantic import Field

from agent.protocol.messages import Message

Text = Annotated[str, Field(max_length=1000)]


class RunnerConfig(Message):
    name: str  # the runner's, on GitHub
    encoded: str = Field(repr=False)  # `encodedJITConfig`, as it came


class TakenJob(Message):
    """As the runner describes it, before any of the job's code has run."""

    repository: Annotated[str, Field(pattern=r"^[\w.-]{1,100}/\.?[\w-][\w.-]{0,99}$")]
    workflow: Text = ""
    name: Text = ""  # as GitHub shows it
    run_id: Text = ""
    event: Text = ""
    from_fork: bool = False
