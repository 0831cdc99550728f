"""The conditions under which the workflow of `tracelens init` runs in CI."""

import sysconfig

import yaml


def test_init_below_repository_root_warns_and_workflow_selects_supported_python(project):
    project.write(".git/HEAD", "")

    assert "the gate does not run yet" in project.run_tracelens("init", "service", "--ci", "gitlab").stderr

    job = yaml.safe_load(project.read_text("service/.gitlab-ci.yml"))["agent-eval"]
    assert job["image"] == f"python:{sysconfig.get_python_version()}"
    assert f"echo {sysconfig.get_python_version()} > .python-version" in job["script"][0]
