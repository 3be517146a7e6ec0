"""The SDE engine as a job and on the command line."""

import numpy as np
import pytest

import fastar
from fastar.runner.spec import build_problem, load_spec
from tests.engines.diffusion.support import run_diffusion
from tests.runner.execution.support import invoke_cli, override_spec, write_spec
from tests.support import AR, ENSEMBLE, SGD, get_example_path

SPEC = {
    "model": AR,
    "start": {"random": True},
    "alpha": {"at": [0, 1, 1e3, 1e6]},
    "simulation": {"method": "diffusion", "N": 10**4, "replicas": 5, "test_patterns": 100},
}


def run_to_completion(job, seconds=0.2, threads=1):
    while job.progress < 1:
        job.advance(seconds, threads)
    return job.get_result()


def test_result_is_independent_of_threads_shards_and_interrupts():
    problem = build_problem(load_spec(SPEC), "simulation", 0)
    problem.compile_kernels()
    expected = run_to_completion(problem.create_job(range(5)))
    job, interrupt_count = problem.create_job(range(2, 5)), 0
    while job.progress < 1:
        job.advance(1e-3, 2)
        job.interrupt()
        job.advance(1e-3, 2)
        saved, job, interrupt_count = (
            job.save_state(),
            problem.create_job(range(2, 5)),
            interrupt_count + 1,
        )
        job.restore_state(saved)
    assert interrupt_count > 10 and len(np.unique(expected["eps_g"][:, -1])) == 5
    for name in ("eps_g", "eps_test", "Q", "R"):
        np.testing.assert_array_equal(job.get_result()[name], expected[name][2:])


def test_method_sweep_has_equal_pattern_counts(tmp_path):
    methods = {"simulation.method": ["overlaps", "diffusion"]}
    spec = override_spec(SPEC, alpha={"at": [0, 3]}, simulation={"N": 100}, sweep=methods)
    del spec["simulation"]["method"]
    result = fastar.run(spec, tmp_path / "out.h5")["simulation"]
    assert result.patterns.values.tolist() == [[0, 300], [0, 300]]


def test_check_suggests_diffusion_if_exact_simulation_exceeds_an_hour(tmp_path):
    def run_check(end, method):
        write_spec(
            tmp_path, override_spec(SPEC, alpha={"at": [end]}, simulation={"method": method})
        )
        return invoke_cli(tmp_path, "check", "spec.toml", "--quick").output

    assert 'method = "diffusion"' in run_check(1e9, "auto") and "overlaps at" in run_check(
        1e9, "auto"
    )
    assert 'method = "diffusion"' not in run_check(1e3, "auto") + run_check(1e9, "diffusion")


@pytest.mark.parametrize(
    ("model", "start", "options", "message"),
    [
        (AR, {}, {"inputs": "binary"}, "±1 inputs need 'weights'"),
        (AR, {}, {"save_weights": True}, "save_weights needs 'weights'"),
        (ENSEMBLE | {"construction": "sign-flip"}, {}, {}, "sign-flip"),
        (SGD | {"K": 30, "M": 30}, {}, {}, "1,395 order parameters"),
        (SGD | {"activation": "tanh"}, {}, {"N": 1e7}, "no exact flow"),
        (AR, {"Q0": [[1, 1], [1, 1]]}, {}, "identical"),
    ],
)
def test_unsupported_model_raises_spec_error(model, start, options, message):
    with pytest.raises(fastar.SpecError, match=f"simulation.method: .*{message}"):
        run_diffusion(model, start, [1], **{"N": 1000} | options)


PULSE_SOURCE = """
import math
from fastar import Exact, Parameter, Rule
from fastar.toolkit import sgn

def get_rate(p):
    return math.nan if p.alpha > p.nan_after else 1.0 if 50 < p.alpha < 50.1 else 0.0

def step(x, y, p, f):
    f[0] = get_rate(p) * sgn(y[0])

def averages(J, B, p, response, diffusion):
    response[0, 1], diffusion[0, 0] = get_rate(p) * math.sqrt(2 / math.pi), get_rate(p) ** 2

def error(x, y, p):
    return (x[0] - y[0]) ** 2

def eps_g(J, B, p):
    return sum([(J[0, c] - B[0, c]) ** 2 for c in range(J.shape[1])])

parameters = {"nan_after": Parameter(1e30)}
hebb = Rule(step, error=error, eps_g=eps_g, exact=Exact(averages), parameters=parameters)
"""


def test_time_dependent_rule_resolves_pulse_and_fails_at_nan(tmp_path):
    (tmp_path / "pulse.py").write_text(PULSE_SOURCE)
    model = {"rule": f"{tmp_path}/pulse.py:hebb", "nan_after": 3e7}
    with pytest.warns(RuntimeWarning, match="1 failed"):
        result = run_diffusion(model, {}, [1e3, 1e8], N=1e12).isel(replica=0)
    assert result.R[0].item() == pytest.approx(0.1 * (2 / np.pi) ** 0.5, abs=2e-6)
    assert result.status == "failed" and np.isnan(result.eps_g[1])
    assert "pulse.py" in str(result.message.values) and "3e+07" in str(result.message.values)


@pytest.mark.slow
def test_status_is_undecided_if_sampling_error_is_too_large():
    model = {"rule": get_example_path("perceptrons.py:perceptron")}
    with pytest.warns(RuntimeWarning, match="undecided"):
        result = run_diffusion(model, {}, [1, 1e12], N=1e6)
    assert result.status == "undecided" and "sampling error" in str(result.message.values)
    assert np.isfinite(result.eps_g[0, 0]) and np.isnan(result.eps_g[0, 1])
