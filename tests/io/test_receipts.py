import math

from bids_odfglow.io.derivatives.receipts import Receipt


def test_a_nan_among_the_arguments_or_results_does_not_void_a_receipt(tmp_path):
    receipt, arguments = Receipt(tmp_path, "study", "step"), {"score": float("nan")}
    receipt.sign(arguments, (float("nan"), 0.1), receipt.fingerprint(arguments))
    missing, present = receipt.recall({"score": float("nan")}, tuple[float, float])
    assert math.isnan(missing)
    assert present == 0.1
    assert receipt.recall({"score": 0.0}, tuple[float, float]) is None
