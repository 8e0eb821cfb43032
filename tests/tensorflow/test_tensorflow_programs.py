"""Whole programs under the hooks of `nanhunt record`: sessions, and those that never train."""

import textwrap

import pytest

from helpers import bisect, first_finding
from tensorflow_helpers import quick_only, record_forked, run_forked

CAUGHT = 4
OLD = """
import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.set_random_seed(0)
rng = np.random.default_rng(0)
x = tf.placeholder(tf.float32, [None, 4])


def batch(step):
    rows = rng.uniform(size=(8, 4))
    rows[5] *= 1e5 if step == BAD else 1
    return rows


def show(session):
    print("weights", [each.tobytes() for each in session.run(tf.global_variables())])
"""
# Each with the number of its bad step.
TRAININGS = {
    "softmax": (
        """
        y_ = tf.placeholder(tf.float32, [None, 3])
        W, b = tf.Variable(tf.zeros([4, 3])), tf.Variable(tf.zeros([3]))
        y = tf.nn.softmax(tf.matmul(tf.nn.dropout(x, rate=0.1), W) + b)
        loss = -tf.reduce_sum(y_ * tf.log(y))  # here
        train = tf.train.GradientDescentOptimizer(0.05).minimize(loss)
        session = tf.InteractiveSession()
        tf.global_variables_initializer().run()
        for step in range(6):
            feed = {x: batch(step), y_: np.eye(3)[rng.integers(3, size=8)]}
            print(loss.eval(feed))
            train.run(feed)
        show(session)
        """,
        3,
    ),
    "two players": (
        """
        G, D = tf.Variable(tf.random_normal([2, 4])), tf.Variable(-tf.ones([4, 1]))
        real = tf.sigmoid(x @ D)
        fake = tf.sigmoid(tf.random_normal([8, 2]) @ G @ D)
        critic_loss = -tf.reduce_mean(tf.log(real) + tf.log(1 - fake))  # here
        critic = tf.train.AdamOptimizer().minimize(critic_loss, var_list=[D])
        player = tf.train.AdamOptimizer().minimize(-tf.reduce_mean(tf.log(fake)), var_list=[G])
        clip, saver = D.assign(tf.clip_by_value(D, -1, 1)), tf.train.Saver()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in range(6):
                session.run([critic, critic_loss], {x: batch(step)})
                session.run(clip)
                saved = saver.save(session, "./model")
                session.make_callable(player)()
                if step == 1:
                    saver.restore(session, saved)
            show(session)
        """,
        6,
    ),
    "monitored": (
        """
        rows = np.concatenate([batch(step) for step in range(6)]).astype("float32")
        data = tf.data.Dataset.from_tensor_slices(rows).batch(8).prefetch(1)
        rows = tf.data.make_one_shot_iterator(data).get_next()
        spread = tf.exp(rows @ tf.get_variable("w", initializer=tf.ones([4, 1])))  # here
        loss = tf.reduce_mean(spread)
        tf.summary.scalar("loss", loss)
        count = tf.train.get_or_create_global_step()
        train = tf.train.MomentumOptimizer(0.001, 0.9).minimize(loss, count)
        hooks = [tf.train.NanTensorHook(loss), tf.train.FinalOpsHook(tf.global_variables())]
        with tf.train.MonitoredTrainingSession(checkpoint_dir="run", hooks=hooks) as session:
            while not session.should_stop():
                session.run(train)
        print("weights", [each.tobytes() for each in hooks[1].final_ops_values])
        """,
        3,
    ),
    "tf_keras in graph mode": (
        """
        import tf_keras

        def error(target, output):
            return tf.exp(output)  # here

        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(tf_keras.optimizers.legacy.Adam(), error)
        rows = np.concatenate([batch(step) for step in range(6)])
        model.fit(rows, rows[:, :1], 8, shuffle=False, verbose=0)
        print("weights", [each.tobytes() for each in model.get_weights()])
        """,
        3,
    ),
}
each_training = pytest.mark.parametrize("name", quick_only(TRAININGS, "softmax", "monitored"))


def training(name, bad):
    return f"BAD = {bad}{OLD}{textwrap.dedent(TRAININGS[name][0])}"


@each_training
def test_a_step_is_a_run_with_gradients(name, tmp_path):
    status, output = record_forked(tmp_path, training(name, bad=3))
    assert status == CAUGHT, output
    finding = first_finding(tmp_path / "traces")
    assert (finding["step"], finding["samples"]) == (TRAININGS[name][1], [5])
    assert finding["location"]["code"].endswith("# here")
    assert not finding.get("handled")


@each_training
def test_a_healthy_session_ends_with_the_same_bits(name, tmp_path):
    def weights(run, folder, *options):
        status, output = run(tmp_path / folder, training(name, bad=None), *options)
        assert status == 0, output
        (line,) = [line for line in output.splitlines() if line.startswith("weights")]
        return line

    assert weights(record_forked, "recorded", "--keep-every", "4") == weights(run_forked, "alone")
    traces = list(tmp_path.glob("recorded/traces/*.h5"))
    assert len(traces) > 1 and {bisect(trace)["verdict"] for trace in traces} == {"clean"}


LOOKS_FIRST = """
loss = tf.reduce_mean(tf.exp(x * tf.Variable(0.5)))
train = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(6):
        feed = {{x: batch(step)}}
        if not np.isfinite(session.run(loss, feed)):
            {reaction}
        session.run(train, feed)
    print(session.run(loss, {{x: np.full((20, 4), {last})}}))
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("bad", "reaction", "last", "status"),
    [(3, "break", 1, CAUGHT), (3, "continue", 1, 0), (None, "break", 1e5, 0)],
    ids=["stops", "skips", "only the evaluation"],
)
def test_a_bad_loss_from_a_run_of_its_own(bad, reaction, last, status, tmp_path):
    script = f"BAD = {bad}{OLD}{LOOKS_FIRST.format(reaction=reaction, last=last)}"
    assert record_forked(tmp_path, script)[0] == status
    finding = first_finding(tmp_path / "traces")
    assert (finding["cause"], finding.get("handled", False)) == ("exp-overflow", status == 0)
    assert status == 0 or finding["step"] == 3


SPEEDS = """
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def speeds():
    return tf.constant([4.0, 0.0]) / tf.constant([2.0, 0.0])  # here


"""
NEVER_TRAIN = {
    "held in a list": "results = {'all': [speeds()]}",
    "held by an object": "class Box: pass\nbox = Box()\nbox.speeds = speeds()",
    "held in a variable": "kept = tf.Variable([0.0, 0.0])\nkept.assign(speeds())",
    "held after a call": "one = tf.function(lambda: tf.ones(1))()\nlate = speeds()",
    "tested": "print(bool(tf.reduce_all(speeds() > 0)))",
    "counted": "print(int(tf.math.count_nonzero(tf.math.is_nan(speeds()))))",
    "printed by a function": "@tf.function\ndef show():\n    tf.print(speeds())\nshow()",
    "added up by a function": (
        "kept = tf.Variable([0.0, 0.0])\ntf.function(lambda: kept.assign_add(speeds())[0])()"
    ),
    "fetched": "with v1.Session():\n    speeds().eval()",
    "printed by a session": "with v1.Session():\n    v1.Print(1, [speeds()]).eval()",
    "assigned by a session": (
        "with v1.Session():\n    kept = v1.Variable([0.0, 0.0])\n    kept.initializer.run()\n"
        "    kept.assign_add(speeds()).op.run()"
    ),
    "from an iterator": (
        "with v1.Session():\n    data = tf.data.Dataset.range(2).map(lambda _: speeds())\n"
        "    v1.data.make_one_shot_iterator(data).get_next().eval()"
    ),
}


@pytest.mark.parametrize("name", quick_only(NEVER_TRAIN, "held in a list", "tested", "fetched"))
def test_a_program_that_never_trains_fails_on_a_nan_that_it_uses(name, tmp_path):
    status, output = record_forked(tmp_path, SPEEDS + NEVER_TRAIN[name])
    assert status == CAUGHT, output
    finding = first_finding(tmp_path / "traces")
    assert finding["cause"] == "divide-by-zero" and not finding.get("handled"), output
    assert finding["location"]["code"].endswith("# here")


QUIET = {
    "cleaned": "x = speeds()\nx = tf.where(tf.math.is_nan(x), 0.0, x)\nprint(int(tf.argmax(x)))",
    "missing data": "print(bool(tf.reduce_any(tf.math.is_nan(np.array([1, np.nan])))))",
    "a mask": "masks = [tf.where(tf.range(2) > 0, 1.0, -np.inf)]",
    "a session that cleans": (
        "with v1.Session():\n    x = speeds()\n    tf.where(tf.math.is_nan(x), 0.0, x).eval()"
    ),
}


@pytest.mark.parametrize("name", quick_only(QUIET, "cleaned"))
def test_a_nan_that_goes_nowhere_is_no_failure(name, tmp_path):
    status, output = record_forked(tmp_path, SPEEDS + QUIET[name])
    assert status == 0, output
