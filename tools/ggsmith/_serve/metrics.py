from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "ggsmith", registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, namespace="ggsmith", registry=self.registry)

        self.requests = counter("requests", "Requests with a body; 499 is a client that left.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that got a slot, or of texts.")
        self.cached_tokens = counter("cached_tokens", "Those of them that a slot already held.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.drafted_tokens = counter("drafted_tokens", "Tokens of drafts that the model checked.")
        self.accepted_tokens = counter("accepted_tokens", "Those of them that replies picked.")
        self.busy_seconds = counter("busy_seconds", "Time in the engine.")
        self.running = gauge("replies_running", "Replies that have a slot.")
        self.waiting = gauge("replies_waiting", "Replies that wait for a slot.")
        self.first_text_seconds = Histogram(
            "first_text_seconds",
            "From a request's body to the first text of its reply.",
            namespace="ggsmith",
            registry=self.registry,
            buckets=[2**power for power in range(-4, 9)],
        )
