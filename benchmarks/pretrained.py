"""The one-step estimators with `pretrained=`, beside each of their two members alone.

Times are for fit and predict, with the loading of the network.
"""

import numpy as np
from common import (
    Data,
    fit_and_call,
    is_regression,
    one_step,
    print_header,
    print_row,
    score,
    small_sets,
    timed,
)
from frozen import DINOV2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    PretrainedFeatures,
)


def compare(data: Data, network: str, seed: int) -> list[float]:
    """The scores of ours, the stack and the guest; the guest's weight; the ratio of times."""
    ours, seconds = timed(fit_and_call, one_step(data, random_state=seed), data)
    stack = one_step(data, pretrained=network, random_state=seed)
    stacked, stack_seconds = timed(fit_and_call, stack, data)
    booster = BoostedExpmKernelRegressor if is_regression(data) else BoostedExpmKernelClassifier
    guest = booster(
        features=PretrainedFeatures(network), nuisances=stack.nuisances_, random_state=seed
    )
    scores = [
        score(predictions, data) for predictions in (ours, stacked, fit_and_call(guest, data))
    ]
    return [*scores, stack.member_weights_["pretrained"], stack_seconds / seconds]


def main() -> None:
    sets, options = small_sets(__doc__, no_dinov2="leave the slowest network out")
    del sets["CIFAR-10, 500"]
    print_header(
        "network", "data", "ours alone", "stacked", "it alone", "its weight", "time over ours"
    )
    for network in ["convnext_atto.d2_in1k", DINOV2][: 2 - options.no_dinov2]:
        for name, data in sets.items():
            rows = [compare(data, network, seed) for seed in range(options.seeds)]
            print_row(network, name, *(f"{value:.2f}" for value in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
