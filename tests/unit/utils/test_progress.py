from adaptlabel.utils.progress import show_progress, track_progress


def test_progress_is_silent_by_default(capsys):
    list(track_progress(range(30), "Counting"))

    assert capsys.readouterr().err == ""


def test_log_gets_one_line_per_tenth(capsys):
    with show_progress():
        list(track_progress(range(30), "Counting"))

    assert capsys.readouterr().err.splitlines() == [f"Counting: {count}/30" for count in range(3, 31, 3)]
