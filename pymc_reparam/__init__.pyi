from .builders import factorial, hex_factor, regression, robust_regression
from .diagnostics.diagnose import diagnose
from .diagnostics.mixing import MixingComparison, compare_mixing
from .diagnostics.report import Diagnosis, Finding
from .errors import ModelWarning, SamplingWarning
from .io.api import load, save
from .plots.forest import plot_contrasts
from .plots.mixing import plot_ess, plot_pairs, plot_traces
from .plots.predictions import plot_predictions
from .plots.study import plot_ess_ratios, plot_power, plot_r_hat, plot_stopping
from .posterior.contrasts import Contrasts, contrasts
from .posterior.cross_validation import loo
from .posterior.describe import describe
from .posterior.log_prior import compute_log_prior
from .posterior.predict import predict
from .posterior.report import Report, report
from .posterior.set_data import set_data
from .posterior.summary import summary
from .priors.prior import Prior
from .reparameterization import ReshapeWarning, reparameterize
from .sampling import sample
from .studies.follow_up import censor_trial
from .studies.performance import ess_ratios, summarize_study
from .studies.run import run_study
from .studies.sample_size import SampleSize, find_sample_size
from .studies.simulators import (
    simulate_cluster_trial,
    simulate_factorial,
    simulate_stepped_wedge,
)

__all__ = [
    "Contrasts",
    "Diagnosis",
    "Finding",
    "MixingComparison",
    "ModelWarning",
    "Prior",
    "Report",
    "ReshapeWarning",
    "SampleSize",
    "SamplingWarning",
    "censor_trial",
    "compare_mixing",
    "compute_log_prior",
    "contrasts",
    "describe",
    "diagnose",
    "ess_ratios",
    "factorial",
    "find_sample_size",
    "hex_factor",
    "load",
    "loo",
    "plot_contrasts",
    "plot_ess",
    "plot_ess_ratios",
    "plot_pairs",
    "plot_power",
    "plot_predictions",
    "plot_r_hat",
    "plot_stopping",
    "plot_traces",
    "predict",
    "regression",
    "reparameterize",
    "report",
    "robust_regression",
    "run_study",
    "sample",
    "save",
    "set_data",
    "simulate_cluster_trial",
    "simulate_factorial",
    "simulate_stepped_wedge",
    "summarize_study",
    "summary",
]
