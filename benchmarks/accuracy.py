"""The accuracy of each recipe for its training time."""

from benchmarks import dlib_peer
from benchmarks.bench import Bench, Rows
from utils.formats.labels import read_labels
from utils.geometry import FloatArray
from utils.metrics import compute_mean_shape, predict_mean_shape

TIMED_RUNS = (  # Each entry holds the arguments of train.py
    "kaggle-cpu --minutes 1.5",
    "kaggle-cpu --minutes 3",
    *(f"{recipe_name} --minutes 10" for recipe_name in ("kaggle-cpu", "part4", "emtcnn", "part3")),
)


def measure_accuracy(bench: Bench) -> Rows:
    """Compare the mean shape, dlib, the recipes and the shipped models on iBUG's validation split."""
    training_path = bench.ibug_directory / "bench_train.xml"
    training_faces = read_labels(training_path)
    validation_faces = read_labels(bench.ibug_directory / "bench_val.xml")
    rows = [["model", "CPU time, one core", "faces seen", "MAE", "NME"]]

    def add_row(title: str, training_time: str, points: FloatArray, faces_seen: str = "") -> None:
        rows.append([title, training_time, faces_seen, *bench.format_validation_metrics(points)])

    mean_shape = compute_mean_shape(training_faces.boxes, training_faces.points)
    add_row("mean shape", "", predict_mean_shape(mean_shape, validation_faces.boxes))
    predictor, training_seconds = dlib_peer.train_predictor(training_path, bench.work_directory)
    dlib_points = dlib_peer.predict_points(predictor, validation_faces)
    add_row("dlib's trainer, default settings", f"{training_seconds / 60:.1f} min", dlib_points)
    for arguments in TIMED_RUNS:
        run = bench.get_trained_run(arguments, core_count=1)
        points = bench.predict_validation_split(run.directory)
        add_row(f"`{run.name}`", f"{run.recipe.minutes:g} min", points, f"{run.result['faces_seen']:,}")
    for model_name in ("default", "realtime"):
        add_row(f"shipped `{model_name}`", "see its model card", bench.predict_validation_split(model_name))
    return rows
