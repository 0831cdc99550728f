"""Makes the results of two runs comparable."""


def remove_latency(document):
    """Return the parsed JSON `document` without the latency metric, which differs between any two runs."""
    if isinstance(document, list):
        return [remove_latency(item) for item in document if not _is_latency_entry(item)]
    if isinstance(document, dict):
        return {key: remove_latency(value) for key, value in document.items() if key != "latency"}
    return document


def _is_latency_entry(item):
    return isinstance(item, dict) and "latency" in (item.get("name"), item.get("metric_name"))
