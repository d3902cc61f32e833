import multiprocessing
import os

from hypothesis import HealthCheck, settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if os.environ.get("LODTOOL_NO_FORK"):
    multiprocessing.set_start_method("spawn")  # As on macOS and Windows.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
