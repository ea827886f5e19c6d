"""What a server says of itself: its series, and its lines about requests."""

import re
import shlex

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_until


class Scrape:
    def __init__(self, server, query=""):
        reply = server.call(f"/metrics{query}")
        assert reply.status == 200, reply.text
        self.text = reply.text
        self.samples = [s for f in text_string_to_metric_families(self.text) for s in f.samples]

    def value(self, name, **labels):
        """The sum of the series that have these labels."""
        named = (sample for sample in self.samples if sample.name == name)
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def label_values(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


def request_line(server, request_id):
    """The fields of that request's line, which must be its only one."""
    pattern = rf"^\S+ \S+ INFO request (id={re.escape(request_id)} .*)"
    (line,) = wait_until(lambda: re.findall(pattern, server.log, re.MULTILINE))
    return dict(word.split("=", 1) for word in shlex.split(line))
