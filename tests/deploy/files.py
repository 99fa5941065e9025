"""What the tests read from deploy/."""

import re
import shlex
from pathlib import Path

from otel_eval_forwarder.settings import load_settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def instructions(keyword):
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def image_environment():
    return dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))


def settings_in_image(environment):
    return load_settings(image_environment() | environment)


def most_state_bytes(settings):
    """What a replica keeps on its own disk when every bound is reached."""
    queues = settings.deliver_queue_bytes + settings.relay_queue_bytes
    return settings.max_intake_bytes + queues + 100 * settings.max_decisions
