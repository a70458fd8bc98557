"""Building the commands that start the CoreNLP and LanguageTool servers."""

import logging
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import get_cache_directory, write_bytes
from zsvqa_hf.io.hashing import hash_bytes

logger = logging.getLogger(__name__)

PORTS = {"corenlp": 9000, "languagetool": 8081}  # the upstream defaults
PARSERS = {
    "shift-reduce": "edu/stanford/nlp/models/srparser/englishSR.ser.gz",
    "pcfg": "edu/stanford/nlp/models/lexparser/englishPCFG.ser.gz",
}
_JAVA_DIRECTORY = Path(__file__).resolve().parent / "java"
_CLASSPATH_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"


def build_server_command(server: str, port: int, *, parser: str = "shift-reduce") -> list[str]:
    """Return the Java command that starts a server on loopback. The first call downloads its libraries with Maven.

    Args:
        server: A key of `PORTS`.
        port: The TCP port to listen on.
        parser: A key of `PARSERS`. Only CoreNLP uses it.

    Raises:
        ZsvqaError: The port is unavailable, Java or Maven is missing, or the download fails.
    """
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ZsvqaError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). "
            f"Choose another with `zsvqa serve --port N {server}`."
        ) from None
    # Without nodelay, each small response waits 40 ms for a delayed TCP ACK.
    command = [
        _find_executable("java"),
        "-Xmx3g",
        "-Dsun.net.httpserver.nodelay=true",
        "-cp",
        _resolve_classpath(server),
    ]
    if server == "languagetool":  # listens on loopback unless --public is passed
        properties_path = _JAVA_DIRECTORY / "languagetool.properties"
        return [*command, "org.languagetool.server.HTTPServer", "--port", str(port), "--config", str(properties_path)]
    return [
        *command,
        f"-Djava.io.tmpdir={get_cache_directory('servers')}",  # where it writes its shutdown key
        "--add-opens=jdk.httpserver/com.sun.net.httpserver.spi=ALL-UNNAMED",
        str(_JAVA_DIRECTORY / "LoopbackCoreNLP.java"),
        *("-port", str(port), "-server_id", str(port), "-timeout", "300000", "-quiet"),
        *("-annotators", "tokenize,pos,parse", "-parse.model", PARSERS[parser]),
    ]


def _resolve_classpath(server: str) -> str:
    pom = _JAVA_DIRECTORY / f"{server}.xml"
    cache_path = get_cache_directory("servers") / f"{server}-{hash_bytes(pom.read_bytes()).hex()}.classpath"
    if cache_path.exists() and all(Path(jar).is_file() for jar in cache_path.read_text().split(os.pathsep)):
        return cache_path.read_text()
    maven = _find_executable("mvn")
    logger.info("Fetching %s with Maven. The first time, this takes a few minutes.", server)
    with tempfile.TemporaryDirectory() as build_directory:
        shutil.copy(pom, Path(build_directory, "pom.xml"))
        command = [maven, "--batch-mode", "--quiet", _CLASSPATH_GOAL, "-Dmdep.outputFile=classpath"]
        if subprocess.run(command, cwd=build_directory, check=False).returncode:
            raise ZsvqaError(
                f"Maven could not fetch {server}; see its output above. Check the connection to Maven Central."
            )
        write_bytes(cache_path, Path(build_directory, "classpath").read_bytes())
    return cache_path.read_text()


def _find_executable(name: str) -> str:
    if not (path := shutil.which(name)):
        raise ZsvqaError(f"`{name}` is not on the PATH. Install Maven and a JDK, 17 or later.")
    return path
