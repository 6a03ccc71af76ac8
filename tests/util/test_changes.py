"""Changes to users' objects can be undone, and keep nothing alive."""

import gc
import weakref

import pytest

from replicate.util import changes


class Thing:
    size = 1


def test_the_first_undo_serves_for_later_changes_of_that_name():
    thing = Thing()
    for size in 2, 3:
        changes.keep(thing, "size", changes.setting("size", size))
    assert thing.size == 3 and changes.kept(thing) == {"size"}
    changes.undo(thing, "size")
    assert not vars(thing) and not changes.kept(thing)


def test_an_error_undoes_only_what_was_changed_meanwhile():
    thing = Thing()
    changes.keep(thing, "size", changes.setting("size", 2))
    with pytest.raises(KeyError), changes.undone_on_error([thing]):
        changes.keep(thing, "colour", changes.setting("colour", "red"))
        raise KeyError
    assert vars(thing) == {"size": 2}


def test_a_changed_object_is_freed():
    thing = Thing()
    changes.keep(thing, "itself", changes.setting("itself", thing))
    alive, key = weakref.ref(thing), id(thing)
    del thing
    gc.collect()
    assert alive() is None and key not in changes._lasting
