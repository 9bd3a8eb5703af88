"""The peer for formula search: one tree at a time in PyTorch, with its Laplacian carried forward in closed form."""

import torch

torch.set_num_threads(1)  # faster than two, for arrays this small

UNARY = [  # each with its first and second derivative, in the order of regrew's defaults
    lambda y: (0 * y, 0 * y, 0 * y),
    lambda y: (y, torch.ones_like(y), 0 * y),
    lambda y: (y**2, 2 * y, torch.full_like(y, 2)),
    lambda y: (y**3, 3 * y**2, 6 * y),
    lambda y: (y**4, 4 * y**3, 12 * y**2),
    lambda y: (y.exp(),) * 3,
    lambda y: (y.sin(), y.cos(), -y.sin()),
    lambda y: (y.cos(), -y.sin(), -y.cos()),
]


def poisson(space, tree, inside, edge):
    """Returns the residuals as a function of the constants."""
    x = torch.cat([torch.tensor(inside), torch.tensor(edge)])
    features, given = [UNARY[index](x) for index in tree[space.inner : space.nodes]], (x[len(inside) :] ** 2).sum(1) / 2

    def node(index, inner, leaves):
        """Returns the value, the gradient and the Laplacian at every point."""
        if index >= space.inner:
            (f, slope, bend), row = features[index - space.inner], leaves[index - space.inner]
            return f @ row[:-1] + row[-1], slope * row[:-1], bend @ row[:-1]
        (a, da, la), (b, db, lb) = (node(2 * index + side, inner, leaves) for side in (1, 2))
        if tree[space.nodes + index] == 0:
            y, dy, ly = a + b, da + db, la + lb
        else:
            y, dy, ly = a * b, a[:, None] * db + b[:, None] * da, a * lb + b * la + 2 * (da * db).sum(1)
        (f, slope, bend), (scale, shift) = UNARY[tree[index]](y), inner[index]
        return scale * f + shift, scale * slope[:, None] * dy, scale * (slope * ly + bend * (dy**2).sum(1))

    def residuals(constants):
        u, _, laplacian = node(0, *space.split(constants))
        return torch.cat([space.dimension - laplacian[: len(inside)], 10 * (u[len(inside) :] - given)])

    return residuals


def levenberg_marquardt(residuals, start):
    """regrew's own short fit."""
    constants, free = torch.tensor(start.constants, dtype=torch.float32), torch.tensor(start.free)
    errors, damping, jacobian = residuals(constants), 0.1, None
    loss = (errors**2).mean()
    for _ in range(20):
        if not loss.isfinite() or damping > 1e4:
            break
        if jacobian is None:
            jacobian = torch.func.jacfwd(residuals)(constants) * free
            jacobian = jacobian * (unit := (1 / jacobian.norm(dim=0)).nan_to_num(0, 0))
        move = torch.linalg.solve_ex(jacobian.T @ jacobian + damping * torch.eye(len(free)), jacobian.T @ errors)[0]
        trial = residuals(constants - unit * move)
        gain = loss - (trial**2).mean()
        settled = damping < 1e-3 and gain.abs() <= 1e-3 * loss
        if gain > 0:
            constants, errors, loss, jacobian = constants - unit * move, trial, (trial**2).mean(), None
        damping = max(damping * (0.2 if gain > 0 else 5), 1e-7)
        if settled:
            break
    return float(loss.nan_to_num(torch.inf))


def adam_then_lbfgs(residuals, start):
    """The short fit of the paper: 20 steps of each."""
    constants = torch.tensor(start.constants, dtype=torch.float32, requires_grad=True)

    def loss():
        constants.grad = None
        (value := (residuals(constants) ** 2).mean()).backward()
        return value

    adam = torch.optim.Adam([constants], 1e-2)
    for _ in range(20):
        adam.step(loss)
    try:
        torch.optim.LBFGS([constants], max_iter=20, line_search_fn="strong_wolfe").step(loss)
    except (IndexError, RuntimeError):  # its line search fails on an overflow
        return torch.inf
    return float(loss().detach().nan_to_num(torch.inf))
