"""`# @hint: write_around` on a store: the data goes to memory without displacing the cache."""

from kernelkiln.plugin import Access, Hint, NotApplicable, Use


def write_around(use: Use, access: Access) -> None:
    if not access.arguments["pointer"].type.is_block():
        raise NotApplicable("a single value does not fill a cache line")
    access.arguments["cache_modifier"] = ".cs"


HINTS = (Hint("write_around", store=write_around),)
