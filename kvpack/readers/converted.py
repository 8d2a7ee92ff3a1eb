"""Old Word and PowerPoint files and binary workbooks, which LibreOffice converts to today's formats."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import starmap
from pathlib import Path

from kvpack.errors import DocumentError
from kvpack.readers.archives import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE

NEWER_SUFFIXES = {".doc": ".docx", ".ppt": ".pptx", ".xlsb": ".xlsx"}
MAX_SECONDS = 300
_ON_A_MAC = "/Applications/LibreOffice.app/Contents/MacOS/soffice"
_PROVIDERS = "/org.openoffice.ucb.Configuration/ContentProviders/Local/SecondaryKeys/Office/ProviderData/Provider"
_SETTINGS = [
    ("/org.openoffice.Office.Common/Security/Scripting", "DisableMacrosExecution", "true"),
    ("/org.openoffice.Office.Common/Security/Scripting", "BlockUntrustedRefererLinks", "true"),
    # LibreOffice would still fetch linked pictures. So every kind of URL goes to its file handler, which refuses them.
    *(
        (_PROVIDERS + number, "ServiceName", "com.sun.star.ucb.FileContentProvider")
        for number in ("3", "4", "4a", "6", "12", "12a", "12b", "43")
    ),
]
_ITEM = '<item oor:path="{}"><prop oor:name="{}"><value>{}</value></prop></item>'
_PROFILE = '<oor:items xmlns:oor="http://openoffice.org/2001/registry">{}</oor:items>'


def converted(data: bytes, suffix: str, label: str) -> bytes:
    newer = NEWER_SUFFIXES[suffix]
    if (program := shutil.which("soffice") or shutil.which(_ON_A_MAC)) is None:
        raise DocumentError(f"{label} is in an old format. Install LibreOffice to have it read, or save it as {newer}.")
    with tempfile.TemporaryDirectory() as name:  # A separate profile leaves the user's open LibreOffice alone.
        (profile := Path(name, "profile", "user")).mkdir(parents=True)
        (profile / "registrymodifications.xcu").write_text(_PROFILE.format("".join(starmap(_ITEM.format, _SETTINGS))))
        (source := Path(name, f"document{suffix}")).write_bytes(data)
        options = [f"-env:UserInstallation={profile.parent.as_uri()}", "--headless", "--convert-to", newer[1:]]
        command, null = [program, *options, "--outdir", name, str(source)], subprocess.DEVNULL
        if data.startswith((OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE)):  # LibreOffice takes other data for plain text.
            with subprocess.Popen(command, stdin=null, stdout=null, stderr=null, process_group=0) as process:
                try:
                    process.wait(MAX_SECONDS)
                except subprocess.TimeoutExpired as error:
                    raise DocumentError(f"{label} takes LibreOffice too long. Save it as {newer}.") from error
                finally:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
        with suppress(FileNotFoundError):
            return source.with_suffix(newer).read_bytes()
    raise DocumentError(f"{label} is damaged or locked, or LibreOffice lacks the part for it. Save it as {newer}.")
