"""The service reports through what it is given, and the command lays that out."""

from headrace import Table
from headrace.cli.output import print_columns
from headrace.service.reporter import Reporter
from headrace.service.watch import Watch
from support.files import drop
from support.landing import AT_ONCE, Landing


class Recorder(Reporter):
    rejects_wanted = 1

    def __init__(self):
        self.news = []

    def loaded(self, news):
        self.news.append(news)


def test_a_load_is_reported_once_as_a_value_and_nothing_is_printed(landing, path, capsys):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n1,a\n,b\n,c\n")
    folder, recorder = Landing(landing, path).folder, Recorder()
    watch = Watch([folder], [folder.list_files()], recorder, folder.view)
    Landing(landing, path).run()

    watch.report()
    watch.report()

    (news,) = recorder.news
    assert (news.counts["inserted"], news.reject_count, len(news.first_rejects)) == (1, 2, 1)
    assert capsys.readouterr() == ("", "")


def test_columns_line_up_whatever_the_width_of_their_characters(capsys):
    widths = {"abcd": 4, "東京": 4, "e\u0301": 1, "a\u200bb": 2, "👩\u200d💻": 2}

    print_columns(["text", "n"], [[text, "|"] for text in widths])

    assert capsys.readouterr().out.splitlines()[2:] == [
        f"{text}{' ' * (4 - width)}  |" for text, width in widths.items()
    ]
