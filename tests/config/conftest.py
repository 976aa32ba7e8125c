import pytest

from tracediff.config.settings import load_config


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory: an empty project, above which no config is looked for."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def load(project):
    def load(text, *tolerances):
        (project / "tracediff.toml").write_text(text, encoding="utf-8", newline="")
        return load_config(tolerances=tolerances)

    return load
