"""Formula search on data, with every default, beside Operon. Run one process to a core, with nothing else on it.

    python benchmarks/feynman.py regrew --noise 0.01
    python benchmarks/feynman.py operon --half tuning
    python benchmarks/feynman.py regrew --tables

Each side has 1,000 rows and 60 s, compilation included. Noise is normal, as a share of the targets' root mean square.
A formula counts if it is within 1e-5 of the truth on a range twice as wide. On noisy data its constants are first
refitted to clean rows. Settings were chosen on every other equation, from the first on. Each result is saved as it
ends, and is not repeated.
"""

import argparse
import functools
import inspect
import time
import warnings

import jax
import ledger
import numpy as np
import scipy.optimize
import sklearn.datasets
import sympy
from feynman_equations import EQUATIONS

import regrew as rg

ROWS, SECONDS = 1000, 60
OPERATOR_SETS = {
    "few": "add,sub,mul,div,constant,variable,sin,cos,exp,sqrt,square",
    "many": "add,sub,mul,div,constant,variable,sin,cos,exp,log,sqrt,square,tanh,asin",
    "basic": "add,sub,mul,div,constant,variable",
}


def equation(name):
    """Returns the truth in x0, x1, ..., and the lower and upper ends of their ranges."""
    function, *ranges = entry if isinstance(entry := EQUATIONS[name], tuple) else [entry]
    bounds = dict.fromkeys(inspect.signature(function).parameters, (1, 5))
    for given in ranges:
        bounds |= given if isinstance(given, dict) else dict.fromkeys(bounds, given)
    return function(*symbols(len(bounds))), *np.array(list(bounds.values()), float).T


def symbols(count):
    return sympy.symbols(f"x:{count}")


def values(expression, x):
    with np.errstate(all="ignore"):
        return np.real(sympy.lambdify(symbols(x.shape[1]), expression)(*x.T)) + np.zeros(len(x))


def refitted(expression, x, y):
    """Fits the decimals of an expression anew."""
    start = list(expression.atoms(sympy.Float))
    names = sympy.symbols(f"c:{len(start)}")
    general = expression.xreplace(dict(zip(start, names, strict=True)))
    function = sympy.lambdify([names, symbols(x.shape[1])], general)

    def errors(constants):
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.real(function(constants, x.T)) - y, nan=1e10).clip(-1e10, 1e10)

    if not start:
        return expression
    options = {"xtol": 1e-15, "ftol": 1e-15, "gtol": None, "x_scale": "jac", "max_nfev": 300}
    fit = scipy.optimize.least_squares(errors, np.array(start, float), **options)
    return general.xreplace(dict(zip(names, map(sympy.Float, fit.x), strict=True)))


def is_the_truth(expression, truth, low, high):
    """The wider range has the same lower end, so that it stays positive."""
    x = np.random.default_rng(1).uniform(low, 2 * high - low, (2000, len(low)))
    x = x[np.isfinite(values(truth, x))]
    true, found = values(truth, x), values(expression, x)
    return bool(
        np.median(np.abs(found / true - 1)) < 1e-5 and np.linalg.norm(found - true) < 1e-5 * np.linalg.norm(true)
    )


def ours(x, y, seconds):
    """It starts with nothing compiled, and keeps a tenth of its time for its last refinement."""
    jax.clear_caches()
    rg.core.programs.forget()
    with warnings.catch_warnings(action="ignore"):
        result = rg.fex.search(rg.fex.regression(x, y), x.shape[1], jax.random.key(0), seconds=0.9 * seconds)
    return [result.expression], {"exact": result.exact, "fits": result.scored}


def operon(x, y, seconds, operators):
    """Returns its own choice, and then the rest of its front. It too stops once the error is that of rounding."""
    from pyoperon.sklearn import SymbolicRegressor

    model = SymbolicRegressor(
        allowed_symbols=OPERATOR_SETS[operators],
        objectives=["nmse", "length"],
        optimizer_iterations=10,
        max_length=30,
        generations=10**6,
        max_evaluations=10**12,
        max_time=seconds,
        epsilon=1e-12,
        model_selection_criterion="bayesian_information_criterion",
        n_threads=1,
        random_state=0,
    ).fit(np.asfortranarray(x), y)
    names = [symbol.name for symbol in symbols(x.shape[1])]
    models = [model.model_, *(entry["tree"] for entry in model.pareto_front_)]
    return [sympy.sympify(model.get_model_string(one, 12, names).replace("^", "**")) for one in models], {}


def on_equation(side, name, noise, seconds):
    truth, low, high = equation(name)
    random = np.random.default_rng(0)
    x = random.uniform(low, high, (ROWS, len(low)))
    y = values(truth, x)
    began = time.process_time()
    (chosen, *others), details = side(x, y + noise * np.sqrt(np.mean(y**2)) * random.normal(size=ROWS), seconds)
    details |= {"seconds": round(time.process_time() - began, 1), "formula": str(chosen)}
    polished = noise or others  # Operon's constants are in float32
    return details | {"found": is_the_truth(refitted(chosen, x, y) if polished else chosen, truth, low, high)}


def tables():
    """Each is real data that comes with scikit-learn. A quarter of the rows is held out."""
    wine, cancer = sklearn.datasets.load_wine().data, sklearn.datasets.load_breast_cancer().data
    return {
        "diabetes": sklearn.datasets.load_diabetes(return_X_y=True, scaled=False),
        "a wine's alcohol": (wine[:, 1:], wine[:, 0]),
        "a tumour's worst concavity": (cancer[:, :10], cancer[:, 26]),
    }


def on_table(side, x, y, seconds):
    held = np.random.default_rng(0).permutation(len(y)) < len(y) // 4
    (chosen, *_), details = side(x[~held], y[~held], seconds)
    error = np.sqrt(np.mean((values(chosen, x[held]) - y[held]) ** 2))
    return details | {"error": error, "size": len(list(sympy.preorder_traversal(chosen))), "formula": str(chosen)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", nargs="?", choices=["regrew", "operon"], default="regrew")
    parser.add_argument("--noise", type=float, default=0.0)
    parser.add_argument("--half", choices=["tuning", "held-out"])
    parser.add_argument("--only", nargs="+", help="equations, by their numbers")
    parser.add_argument("--tables", action="store_true")
    parser.add_argument("--operators", choices=OPERATOR_SETS, default="many", help="Operon's")
    ledger.add_arguments(parser)
    arguments = parser.parse_args()
    side = ours if arguments.side == "regrew" else functools.partial(operon, operators=arguments.operators)
    label = "regrew" if side is ours else f"operon-{arguments.operators}"
    path, seconds, names = arguments.out / f"feynman-{label}.jsonl", 1 if arguments.smoke else SECONDS, list(EQUATIONS)
    halves = {"tuning": names[::2], "held-out": names[1::2]}
    for name, (x, y) in tables().items() if arguments.tables else ():
        print(name, ledger.kept(path, [name, seconds], functools.partial(on_table, side, x, y, seconds)), flush=True)
    for half in [] if arguments.tables else [arguments.half] if arguments.half else halves:
        found = []
        for name in [name for name in halves[half] if name in (arguments.only or names)][: arguments.smoke or None]:
            measure = functools.partial(on_equation, side, name, arguments.noise, seconds)
            found.append(ledger.kept(path, [name, arguments.noise, seconds], measure))
            print(name, found[-1], flush=True)
        false = sum(result.get("exact", False) and not result["found"] for result in found)
        print(f"{half}: {sum(result['found'] for result in found)} of {len(found)}; {false} wrongly marked exact")
