"""Ordinary mistakes give the right result or an error, and users' own layers run as written."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from twins import assert_close, assert_same_pass, assert_same_state, normal, twins

from convolt import models, nn, optim
from convolt.nn.steps.packed import CACHED_SHAPES

X, LABELS = normal(12, 2, 6, 6), np.arange(12) % 3


def classifier(*more):
    nn.manual_seed(0)
    features = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(64, 3), *more)


def test_one_layer_used_twice(backend_name):
    def make(m):
        conv, norm, relu = m.Conv2d(2, 2, 3, padding=1, bias=False), m.BatchNorm2d(2), m.ReLU()
        return m.Sequential(conv, norm, relu, conv, relu, m.Residual(conv), norm)

    ours, theirs = twins(make)
    assert len(ours.parameters()) == 3
    assert_same_pass(ours, theirs, X)
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-5)
    assert_close(ours.freeze()(X), ours.eval()(X))


class Scale(nn.Module):
    """Keeps its input, and returns an array that it also keeps."""

    def __init__(self):
        self.factor = nn.Parameter(0.5)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.x, self.y = x, np.exp(x * self.factor.data)
        return self.y

    def backward(self, grad):
        grad *= self.y
        self.factor.grad += (grad * self.x).sum()
        return grad * self.factor.data


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(2, 3, 3),
        lambda: nn.ConvTranspose2d(2, 3, 3),
        lambda: nn.BatchNorm2d(2),
        lambda: nn.Sigmoid(),
        lambda: nn.Softmax(),
        lambda: nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(72, 3), nn.ReLU()),
        lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        lambda: nn.Residual(nn.Tanh(), nn.Conv2d(2, 2, 1)),
        lambda: Scale(),
        lambda: nn.Sequential(Scale()),
    ],
)
def test_input_and_output_edited_before_backward(make, channels_last):
    model, results = make(), []
    for edit in (False, True):
        model.zero_grad()
        x = normal(*X.shape, channels_last=channels_last)
        y = model(x)
        if edit:
            x[...], y[...] = 7, -7
        results.append([model.backward(normal(*y.shape)), *(p.grad for p in model.parameters())])
    for edited, clean in zip(*results, strict=True):
        np.testing.assert_array_equal(edited, clean)


@pytest.mark.parametrize("make", [classifier, nn.ReLU, Scale])
def test_backward_twice_or_before_forward(make):
    model = make()
    with pytest.raises(RuntimeError, match="forward call first"):
        model.backward(X)
    y = model(X)
    with pytest.raises(ValueError, match="output's shape"):
        model.backward(y[1:])
    model.backward(y)
    with pytest.raises(RuntimeError, match="forward call first"):
        model.backward(y)


def test_forgotten_eval(tmp_path):
    model = classifier()
    y = model(X)
    before = model.state_dict()
    outputs, frozen, scores = nn.predict(model, X), model.freeze(), nn.evaluate(model, X, LABELS)
    model.summary(X.shape)
    assert all(module.training for module in model.modules())
    assert_same_state(model.state_dict(), before)
    assert model.backward(y).shape == X.shape

    nn.save(model, tmp_path / "model")
    expected = model.eval()(X)
    for actual in (outputs, frozen(X), nn.load(tmp_path / "model")(X)):
        assert_close(actual, expected)
    assert scores["loss"] == pytest.approx(nn.cross_entropy(expected, LABELS)[0])

    (record,) = nn.fit(model.train(), X, LABELS, epochs=1, validation=(X, LABELS))
    assert not any(module.training for module in model.modules())
    assert record["val_loss"] == pytest.approx(nn.cross_entropy(model(X), LABELS)[0])
    assert model[1].num_batches_tracked == 2


def test_a_kept_state_dict():
    model = classifier()
    best, weight = model.state_dict(), model[0].weight.data
    nn.fit(model, X, LABELS, epochs=1)
    trained = model.state_dict()
    assert not np.array_equal(trained["0.weight"], best["0.weight"])

    wrong = {**best, "5.weight": best["5.weight"].T, "6.bias": 0}
    del wrong["1.running_var"]
    with pytest.raises(
        ValueError, match=r"missing keys: 1\.running_var; unexpected keys: 6\.bias; .*5\.weight"
    ):
        model.load_state_dict(wrong)
    with pytest.raises(TypeError, match=r"5\.bias"):
        model.load_state_dict({**best, "5.bias": ["a", "b", "c"]})
    assert_same_state(model.state_dict(), trained)

    del best["1.num_batches_tracked"]
    model.load_state_dict(best)
    assert model[0].weight.data is weight
    np.testing.assert_array_equal(weight, best["0.weight"])


def test_label_shapes():
    forms = LABELS, LABELS[:, None], LABELS.astype(float), LABELS.astype(np.uint8), np.eye(3)[LABELS]
    records = [nn.fit(classifier(), X, labels, epochs=2, seed=0)[-1] for labels in forms]
    assert all(record == pytest.approx(records[0], rel=1e-4) for record in records)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (LABELS + 1, "subtract 1"),
        (np.r_[LABELS[:-1], -1], "from 0 to 2"),
        (LABELS + 0.5, "whole"),
        (LABELS[1:], "same number"),
        (np.eye(4)[LABELS], "one-hot"),
        (2 * np.eye(3)[LABELS], "sum to 1"),
    ],
)
def test_bad_labels_stop_training_before_it_starts(labels, words):
    model = classifier()
    before = model.state_dict()
    with pytest.raises(ValueError, match=words):
        nn.fit(model, X, labels, epochs=1, batch_size=2)
    with pytest.raises(ValueError, match=words):
        nn.fit(model, X, LABELS, epochs=1, validation=(X, labels))
    assert_same_state(model.state_dict(), before)


def test_mse_loss_does_not_broadcast():
    with pytest.raises(ValueError, match=r"\(4, 1\), got \(4,\)"):
        nn.mse_loss(np.zeros((4, 1)), np.zeros(4))


def test_softmax_before_cross_entropy():
    for last in (nn.Softmax(), nn.Sequential(nn.Softmax())):
        with pytest.raises(ValueError, match=r"ends in Softmax.*model\[:-1\]"):
            nn.fit(classifier(last), X, LABELS, epochs=1)


def test_training_through_binary_step():
    assert nn.BinaryStep()([[-1, 0, 2]]).tolist() == [[0, 1, 1]]
    with pytest.raises(RuntimeError, match="BinaryStep has no gradient"):
        nn.fit(classifier(nn.BinaryStep()), X, LABELS, epochs=1)
    assert nn.fit(nn.Sequential(nn.BinaryStep(), classifier()), X, LABELS, epochs=1)


def test_one_frozen_model_in_many_threads():
    model = nn.Sequential(
        nn.Conv2d(2, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2),
        nn.Flatten(), nn.Linear(64, 3),
    )  # fmt: skip
    frozen = model.freeze()
    images = [normal(1 + i % 3, 2, 8 + i % 7, 8 + i % 5, seed=i, channels_last=i % 2) for i in range(80)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(images, pool.map(frozen, images), strict=True):
            assert_close(y, model(x))
    assert 0 < len(frozen._fused.steps[0].calls) <= CACHED_SHAPES


def test_a_frozen_model_is_a_copy_that_cannot_change():
    model = classifier()
    frozen, state = model.freeze(), model.state_dict()
    expected = nn.predict(model, X)
    nn.fit(model, X, LABELS, epochs=1)
    assert_close(frozen(X), expected)
    assert_same_state(frozen.state_dict(), state)
    assert frozen[:3](X).shape == (12, 4, 4, 4)
    for change in (frozen.train, lambda: frozen.backward(expected), lambda: frozen.load_state_dict(state)):
        with pytest.raises(RuntimeError, match="frozen"):
            change()


def test_a_head_trains_on_frozen_features():
    model = nn.Sequential(classifier()[:5].freeze(), nn.Linear(64, 3))
    features = model[0](X)
    history = nn.fit(model, X, LABELS, epochs=20, seed=0)
    assert history[-1]["loss"] < history[0]["loss"]
    np.testing.assert_array_equal(model[0](X), features)
    assert_close(model.freeze()(X), model(X))


def test_raw_pixels_name_prepare():
    model = models.lenet()
    model.preparation = nn.Preparation(1, 28, 28)
    pixels = np.zeros((2, 1, 28, 28), np.uint8)
    wrapped = nn.Sequential(model, nn.Softmax())
    for whole in model, model.freeze(), wrapped, wrapped.freeze():
        for call in whole, whole[:1], lambda x, whole=whole: nn.predict(whole, x):
            with pytest.raises(TypeError, match="prepare"):
                call(pixels)
    assert model[1:].preparation is None


def test_grey_images_without_a_channel_axis_get_the_remedy():
    with pytest.raises(ValueError, match=r"x\[:, None\]"):
        models.lenet()(np.zeros((2, 28, 28)))


class Gated(nn.Module):
    """`conv(conv(x)) * sigmoid(x)`, from inner layers."""

    def __init__(self):
        self.conv, self.gates = nn.Conv2d(2, 2, 1, dtype=np.float64), [nn.Sigmoid()]

    def forward(self, x):
        self.left, self.right = self.conv(self.conv(x)), self.gates[0](x)
        return self.left * self.right

    def backward(self, grad, need_input_grad=True):
        left = self.conv.backward(self.conv.backward(grad * self.right))
        return left + self.gates[0].backward(grad * self.left)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)

    def backward(self, grad):
        return super().backward(2 * grad)


class Quadrupled(Doubled):
    def forward(self, x):
        return 2 * super().forward(x)

    def backward(self, grad):
        return super().backward(2 * grad)


@pytest.mark.parametrize("make", [Scale, Gated, lambda: Quadrupled(2, 2, 1, dtype=np.float64)])
@pytest.mark.parametrize("twice", [False, True])
def test_own_layers_have_the_right_gradients(make, twice):
    nn.manual_seed(0)
    layer = make()
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.ReLU()) if twice else layer
    x, grad = X.astype(np.float64), normal(*X.shape, seed=1)
    model(x)
    nn.predict(model, x + 1)
    grad_x = model.backward(grad)
    for array, gradient in [(x, grad_x), *((p.data, p.grad) for p in model.parameters())]:
        direction, sides = normal(*array.shape, seed=2).astype(np.float64), []
        for shift in (1e-7, -2e-7):
            array += shift * direction
            sides.append((model(x) * grad).sum())
        assert (sides[0] - sides[1]) / 2e-7 == pytest.approx((gradient * direction).sum(), rel=1e-3)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Python itself evaluates them")
def test_annotations_of_an_own_layer_are_not_evaluated():
    class Annotated(nn.Module):
        def forward(self, x):
            return 2 * x

        def backward(self, grad: OnlyForTypeCheckers):  # noqa: F821
            return 2 * grad

    layer = Annotated()
    assert_close(layer.backward(layer(X)), 4 * X)


def test_a_subclass_is_never_fused_away():
    class Leaky(nn.ReLU):
        def forward(self, x):
            return np.maximum(x, x / 10)

    class Negated(nn.Identity):
        def __call__(self, x):
            return -super().__call__(x)

    conv = Doubled(2, 2, 1)
    y = nn.Conv2d.forward(conv, X)
    model = nn.Sequential(conv, nn.BatchNorm2d(2, eps=0), Leaky(), Negated()).eval()
    for run in (model, model.freeze()):
        assert_close(run(X), -np.maximum(2 * y, y / 5))


def test_a_subclass_that_only_builds_is_looked_into():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(2, 5, 1), nn.ReLU())

    assert "Conv2d(2, 5, 1)" in Block().summary(X.shape)


def test_own_layers_train_and_see_the_mode():
    class Mode(nn.Module):
        def forward(self, x):
            return x + self.training

    assert not nn.predict(Mode(), np.zeros((2, 2))).any()
    mode = Mode()
    with pytest.raises(NotImplementedError, match="Mode does not define backward"):
        mode.backward(mode(X))

    scale = Scale()
    model = classifier(scale, scale)
    nn.fit(model, X, LABELS, epochs=3, optimizer=optim.SGD(model.parameters(), lr=1e-3, momentum=0.9))
    assert model.state_dict()["6.factor"] != 0.5
    assert scale.calls == 2 * (3 + 1)  # three batches, and the check of the labels
