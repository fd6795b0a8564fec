"""`agent doctor`."""

import sys
from collections import Counter

import click

from agent.cli import text
from agent.cli.options import config_file, config_option, json_option

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command()
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 3600),
    default=60,
    help="Give up on a check after this long (60).",
)
@json_option
@config_option
def doctor(timeout: int, as_json: bool) -> None:
    """Check that this host can run jobs, and say how to mend what is wrong.

    Run it as the daemon's user. It leaves leased devices alone. The exit status is 1 if there is
    an error, and 0 if there are only warnings.

    \b
    Example:
      sudo agent doctor
    """
    from agent.cli.doctor_forges import forge_checks
    from agent.config import load_settings
    from agent.host.doctor.examine import CHECKS, examine
    from agent.systemd.credentials import with_credentials

    findings, settings = [], with_credentials(load_settings(config_file()))
    for check, finding in examine(settings, timeout, CHECKS | forge_checks(settings)):
        findings.append({"check": check, **finding._asdict()})
        if not as_json:
            level = text.styled(f"{finding.level:8}", fg=_COLOURS[finding.level])
            click.echo(f"{level} {check:12} {text.printable(finding.message)}")
            if finding.remedy:
                click.echo(f"{'':21} {text.styled(text.printable(finding.remedy), bold=True)}")
    counts = Counter(finding["level"] for finding in findings)
    if as_json:
        text.print_json({"ok": not counts["error"], "findings": findings})
    else:
        click.echo(f"\nErrors: {counts['error']}. Warnings: {counts['warning']}.")
    sys.exit(1 if counts["error"] else 0)
