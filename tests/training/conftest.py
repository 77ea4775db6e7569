from tests.forecaster.fixtures import fitted, waves  # noqa: F401
