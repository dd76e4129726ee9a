"""Each kind of URI against a server on loopback: the same samples, and no credentials shown."""

import gzip
import json
import multiprocessing
import pickle
import shutil
import sys
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from functools import cache
from types import SimpleNamespace

import flask
import pytest

import ingest
from ingest.storage.drivers import versioned
from ingest.storage.locations import storage_at
from ingest.tools.outputs import Output
from tests.support import buckets, servers
from tests.support.helpers import SMALL, pairs, stored
from tests.support.unreliable import Proxy, free_port
from tests.support.writers import write_mds

SLOW = ("seaweed", "azurite", "nginx")
UNLISTED = ("web", "nginx")
FEW = 12
SECRET = "never-to-be-shown"


def on(*names):
    marked = [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in names]
    return pytest.mark.parametrize("server", marked, indirect=True)


EVERYWHERE = on("moto", "google", "web", "hub", *SLOW)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    def start(name):
        root = tmp_path_factory.mktemp(name)
        made = buckets.serving() if name == "moto" else getattr(servers, name)(root)
        server = stack.enter_context(made)
        server.name = name
        return server

    with ExitStack() as stack:
        yield cache(start)


@pytest.fixture
def server(request, started, monkeypatch):
    server = started(request.param)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(scope="module")
def few(photos, tmp_path_factory):
    """Class folders and a manifest, with names that a URL must escape."""
    root, rows = tmp_path_factory.mktemp("few"), ["path,label"]
    for number, path in enumerate(sorted(photos.glob("*/*"))[:FEW]):
        name = f"images/class {number % 2}/é+{number}&=,.jpg"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / name)
        rows.append(f'"{name}",{number}')
    (root / "list.csv").write_text("\n".join(rows))
    return root


@EVERYWHERE
def test_files_and_a_manifest(server, few):
    location = server.upload(few, "few")
    for part in ["list.csv"] + ["images"] * (server.name not in UNLISTED):
        remote, local = ingest.open(f"{location}/{part}"), ingest.open(few / part)
        assert pairs(pickle.loads(pickle.dumps(remote))) == pairs(local) and len(local) == FEW
        assert remote.classes == local.classes
        assert remote.name(3) == local.name(3).replace(str(few), location)


@EVERYWHERE
@pytest.mark.parametrize("format", ["mds", "mds zstd", "tar", "parquet"])
def test_shards(server, written, samples, format):
    location = server.upload(folder := written(format), format.replace(" ", "-"))
    if server.name in UNLISTED and "mds" not in format:
        location = [f"{location}/{path.name}" for path in sorted(folder.iterdir())]
    source = ingest.open(location)
    assert pairs(source) == samples
    assert stored(source, [77, 3])["image"] == [samples[77][0], samples[3][0]]


@EVERYWHERE
def test_a_missing_location_is_named(server, few):
    location = server.upload(few, "few") + "-not"
    with pytest.raises(ingest.SourceError, match=f"{location}: No such file"):
        ingest.open(location)


@on("moto", "google", "web", *SLOW)
def test_a_shard_that_was_replaced_is_refused(server, samples, tmp_path):
    first, second = (write_mds(tmp_path / str(n), [(samples[0][0], n)]) for n in range(2))
    source = ingest.open(server.upload(first, "replaced"))
    time.sleep(1.1 * (server.name == "nginx"))  # whose ETag is the size and the second
    server.upload(second, "replaced")
    with pytest.raises(ingest.SourceError, match="changed since the source was opened"):
        pairs(source)


@on("moto", "seaweed", "azurite")
def test_commands_can_write(server, few):
    output = Output.at(server.upload(few, "few") + "-output")
    assert output.listing() == ([], {})
    output.write("a.json", b"[1]")
    assert output.read("a.json") == b"[1]" and [*output.listing().files] == ["a.json"]
    output.remove("a.json")
    assert not output.listing().files


@on("web", "hub")
def test_commands_cannot_write_to_the_web(server, few):
    with pytest.raises(ingest.ConfigError, match="can only be read"):
        Output.at(server.upload(few, "few")).write("a", b"")


@on("moto")
def test_folder_markers_are_no_files(server, few):
    location = server.upload(few / "images", "marked")
    for key in ("marked/", "marked/class 0/"):
        server.client.put_object(Bucket="data", Key=key)
    source = ingest.open(location)
    assert len(source) == FEW and not source.catalog.ignored


@on("moto", "google")
@pytest.mark.parametrize("key", ["b//c.jpg", "b/d//e/f.jpg", "b/\r.jpg", "./x", "b/Icon\r", "/x"])
def test_unusual_keys_are_listed_and_read(server, samples, tmp_path, key):
    prefix, keys = f"unusual-{key.encode().hex()}", ["a/0.jpg", "b/0.jpg", key]
    for name, (image, _) in zip(keys, samples, strict=False):
        server.put(f"{prefix}/{name}", image if name.endswith(".jpg") else b"notes")
    source = ingest.open(location := server.upload(tmp_path, prefix))
    found = {source.name(i): image for i, (image, _) in enumerate(pairs(source))}
    named = {f"{location}/{name}": samples[n][0] for n, name in enumerate(keys)}
    assert found == {name: image for name, image in named.items() if name.endswith(".jpg")}


@on("google")
def test_googles_gzip_encoding_is_undone(server, few, written, samples, tmp_path, monkeypatch):
    for prefix, folder in [("gzip", few), ("gzip-tar", written("tar"))]:
        for name, data in servers.files_in(folder):
            server.put(f"{prefix}/{name}", gzip.compress(data), contentEncoding="gzip")
    for part, cache_dir in [("list.csv", None), ("images", None), ("images", tmp_path)]:
        remote = ingest.open(f"gs://data/gzip/{part}", cache_dir=cache_dir)
        assert pairs(remote) == pairs(ingest.open(few / part))
    shards = ingest.open("gs://data/gzip-tar")
    assert stored(shards, [77])["image"] == [samples[77][0]]
    monkeypatch.setattr("ingest.storage.stores.gcs.PART_BYTES", 1001)
    with pytest.raises(ingest.SourceError, match="upload it again without -z"):
        stored(shards, [77])


@on("google")
def test_googles_objects_are_cached_by_size_and_generation(server):
    generation = server.put("identity/a", b"abc")["generation"]
    storage = storage_at("gs://data", None, None)
    expected = versioned("data/identity/a", 3, generation)
    assert storage.stat(expected.path) == storage.list("data/identity").files["a"] == expected
    assert storage.origin == server.environment["STORAGE_EMULATOR_HOST"]


@on("hub")
def test_the_hub_redirects_once_for_each_shard_until_that_expires(server, written, samples):
    location = server.upload(written("tar"), "redirects")
    source, state = ingest.open(location), server.state
    for _ in range(2):
        state.signature, state.redirects = state.signature + 1, 0
        ids = range(0, 100, 3)
        assert stored(source, ids)["image"] == [samples[i][0] for i in ids]
        assert state.redirects == len([*written("tar").iterdir()])


@on("hub")
def test_the_hubs_rate_limit_is_waited_out(server, few, monkeypatch, caplog):
    location, pauses = server.upload(few, "few") + "/images", []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("ingest.storage.retries._said", {})
    server.state.busy = 1
    source = ingest.open(location)
    server.state.busy = 1
    stored(source, [0])
    assert [int(pause) for pause in pauses] == [77, 77] and "429" in caplog.text
    server.state.busy = 2
    with pytest.raises(ingest.SourceError, match=f"{location}: .*429"):
        ingest.open(location, retry_seconds=5)


def _send_first(source, pipe):
    try:
        pipe.send(stored(source, [0])["image"][0])
    except ingest.SourceError as error:
        pipe.send(str(error))


@on("moto", "web")
def test_a_forked_process_never_hangs(server, written, samples):
    source, context = (
        ingest.open(server.upload(written("mds"), "mds")),
        multiprocessing.get_context("fork"),
    )
    here, there = context.Pipe()
    (child := context.Process(target=_send_first, args=(source, there), daemon=True)).start()
    assert here.poll(100)
    assert here.recv() == samples[0][0] if server.name == "moto" else "'spawn'" in here.recv()
    child.kill()


@pytest.fixture
def proxy(server):
    with closing(Proxy(server.port)) as proxy:
        yield proxy


@on("moto")
def test_aws_credentials_come_from_a_profile_and_are_refreshed(
    server, proxy, few, tmp_path, monkeypatch
):
    def issue(key):
        end = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        login = {"AccessKeyId": key, "SecretAccessKey": SECRET, "SessionToken": "t"}
        (tmp_path / "login").write_text(json.dumps({"Version": 1, "Expiration": end, **login}))

    (tmp_path / "config").write_text(f"[profile job]\ncredential_process = cat {tmp_path}/login")
    for name in buckets.LOGIN:
        monkeypatch.delenv(name)
    settings = {"CONFIG_FILE": tmp_path / "config", "PROFILE": "job", "ENDPOINT_URL": proxy.url}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    issue("FIRST")
    source = ingest.open(server.upload(few, "few") + "/images")
    assert b"Credential=FIRST/" in proxy.heads[-1]
    issue("SECOND")
    time.sleep(1.1)
    stored(source, [0])
    assert b"Credential=SECOND/" in proxy.heads[-1]
    assert SECRET.encode() not in pickle.dumps(source)


@on("moto")
@pytest.mark.parametrize(
    "setting", ["endpoint_url", "services = s\n[services s]\ns3 =\n endpoint_url"]
)
def test_a_profile_names_the_server_for_reads_and_writes(
    server, proxy, few, tmp_path, monkeypatch, setting
):
    url = server.environment["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(f"[profile r2]\nregion = auto\n{setting} = {proxy.url}")
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "r2")
    assert len(ingest.open(server.upload(few, "few") + "/images")) == FEW
    assert b"/auto/s3/" in proxy.heads[-1]
    (tmp_path / "config").write_text(f"[profile r2]\n{setting} = {url}")
    Output.at("s3://data/profile").write("a", b"1")
    assert server.client.get_object(Bucket="data", Key="profile/a")["Body"].read() == b"1"


@pytest.mark.parametrize(
    ("region", "host"),
    [("us-gov-west-1", "amazonaws.com"), ("cn-north-1", "amazonaws.com.cn")],
)
def test_only_the_configured_region_of_aws_is_asked(monkeypatch, region, host):
    with closing(Proxy(None)) as proxy:  # it turns every request away
        proxy.refuse = 1
        for name in ("no_proxy", "NO_PROXY", "AWS_ENDPOINT_URL"):
            monkeypatch.delenv(name, raising=False)
        proxies = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], proxy.url)
        for name, value in {**buckets.LOGIN, **proxies, "AWS_REGION": region}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ingest.SourceError):
            ingest.open("s3://data/few", retry_seconds=0)
    asked = {head.split()[1].decode().removeprefix("data.") for head in proxy.heads}
    assert asked == {f"s3.{region}.{host}:443"}


@on("google")
def test_google_credentials_come_from_a_file_and_are_refreshed(
    server, proxy, few, tmp_path, monkeypatch
):
    tokens, issued = flask.Flask("tokens"), []

    @tokens.post("/")
    def exchange():
        issued.append(f"token{len(issued)}")
        return {"access_token": issued[-1], "expires_in": 60}  # so soon that it is always due

    (tmp_path / "subject").write_text(SECRET)
    with servers.running(tokens) as port:
        login = {
            "type": "external_account",
            "audience": "tests",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://127.0.0.1:{port}/",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "login").write_text(json.dumps(login))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login"))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "tests")
        # Google sends these, but its emulator does not.
        proxy.more_headers = b"ETag: 1\r\nLast-Modified: Wed, 01 Jan 2025 00:00:00 GMT\r\n"
        query = f"?endpoint_override=127.0.0.1:{proxy.port}&scheme=http"
        source = ingest.open(server.upload(few, "few") + "/images" + query)
        before = len(issued)
        stored(source, [0])
    assert any(f"Bearer {new}\r".encode() in proxy.heads[-1] for new in issued[before:])


@on("azurite")
def test_an_azure_signature_or_a_wrong_key(server, few, monkeypatch):
    from azure.storage.blob import generate_container_sas

    location, end = server.upload(few, "few") + "/images", datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas("account", "data", server.key, permission="rl", expiry=end)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "signed")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", token)
    assert pairs(ingest.open(location)) == pairs(ingest.open(few / "images"))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "refused")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", token.replace("sig=", "sig=wrong"))
    with pytest.raises(ingest.SourceError, match=r"403.*check the credentials") as refusal:
        ingest.open(location)
    assert "wrong" not in str(refusal.value)


@on("moto", "seaweed")
def test_libcurl_alone_reads_a_sound_store(server, few, written, samples, monkeypatch):
    files = ingest.open(server.upload(few, "few") + "/images")
    shards = ingest.open(server.upload(written("mds"), "mds"))
    monkeypatch.delattr("ingest.storage.stores.s3.S3.read")
    monkeypatch.delattr("ingest.storage.stores.base.Store.read")
    assert pairs(files) == pairs(ingest.open(few / "images"))
    assert stored(shards, [77, 3, 50])["image"] == [samples[i][0] for i in (77, 3, 50)]


@on("moto")
def test_samples_from_s3_are_not_copied_into_their_block(server, few, monkeypatch):
    source, expected = (
        ingest.open(server.upload(few, "few") + "/images"),
        ingest.open(few / "images"),
    )
    images = stored(expected, [7, 2, 9])["image"]
    monkeypatch.delattr("actors.blocks.BytesWriter")
    assert stored(source, [7, 2, 9])["image"] == images


@on("moto")
def test_a_public_bucket_is_read_without_credentials(server, proxy, samples, monkeypatch):
    server.client.create_bucket(Bucket="public", ACL="public-read")
    for number, (image, _) in enumerate(samples[:3]):
        key = f"{number}/0.jpg"
        server.client.put_object(Bucket="public", Key=key, Body=image, ACL="public-read")
    for name in buckets.LOGIN:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    assert stored(ingest.open("s3://public"))["image"] == [image for image, _ in samples[:3]]
    assert (
        b"authorization" not in b"".join(proxy.heads).lower() and b"curl" in proxy.heads[-1].lower()
    )


@on("moto")
def test_one_replaced_image_among_many_is_refused(server, few):
    source = ingest.open(location := server.upload(few / "images", "rewritten"))
    time.sleep(1)
    server.put(
        source.name(5).removeprefix("s3://data/"), bytes(len(stored(source, [5])["image"][0]))
    )
    with pytest.raises(ingest.SourceError, match=f"{location}.*changed since"):
        pairs(source)


@on("seaweed")
def test_a_wrong_aws_key_is_refused_at_once(server, few):
    location = server.upload(few, "few").replace("://", f"://test:{SECRET}@")
    with pytest.raises(ingest.SourceError, match=r"s3://data/few: .*403.*check the credentials"):
        ingest.open(location)


@on("moto", "web")
@pytest.mark.parametrize("fault", [403, 400, 503, "no server"])
def test_no_error_log_or_state_holds_a_secret(server, proxy, few, caplog, monkeypatch, fault):
    monkeypatch.setattr("ingest.storage.retries._FIRST_WORD_SECONDS", 0)
    monkeypatch.setattr("ingest.storage.retries._MOMENTARY_TRIES", 1)
    server.upload(few, "few")

    def location(port):
        if server.name == "moto":
            return f"s3://key:{SECRET}@data/few/list.csv?endpoint_override=127.0.0.1:{port}&scheme=http"
        return f"http://me:{SECRET}@127.0.0.1:{port}/few/list.csv?signature={SECRET}"

    source = ingest.open(location(proxy.port), retry_seconds=0.1)
    with ingest.Loader(source, SMALL, batch_size=2) as loader:
        next(iter(loader))
        shown = [loader.state_dict(), source, source.name(0), source.catalog.reader()]
    assert (b"Credential=key/" if server.name == "moto" else b"?signature=") in proxy.heads[-1]
    with pytest.raises(ingest.SourceError) as failure:
        if fault == "no server":
            ingest.open(location(free_port()), retry_seconds=0.1)
        proxy.refuse, proxy.refusal = 1, (fault, f"<Token>{SECRET}</Token>".encode())
        pairs(source)
    assert "few/" in str(failure.value)
    assert SECRET not in repr(shown) + str(failure.value) + caplog.text


@on("moto")
def test_a_command_shows_no_login(server, few, cli):
    location = server.upload(few, "few").replace("://", f"://key:{SECRET}@") + "/images"
    error = cli("train", location, "--recipe", "nnunet", "--retry-seconds", 1, status=2)["error"]
    assert "s3://data/few/images" in error and SECRET not in error


@on("moto")
def test_no_result_or_file_of_a_command_holds_a_login(server, few, cli, tmp_path):
    data = server.upload(few, "few").replace("://", f"://key:{SECRET}@") + "/images"
    output = f"s3://key:{SECRET}@data/packed"
    shown = [cli("check", data), cli("pack", data, output), cli("pack", data, tmp_path)]
    shown.append(cli("preview", data, "--output", f"{output}/a.txt", status=2))
    assert len(ingest.open(output)) == FEW and SECRET not in repr(shown)
    assert not any(SECRET.encode() in content for _, content in servers.files_in(tmp_path))


def test_a_server_without_ranges_serves_a_manifest_but_no_shards(few, written, tmp_path):
    shutil.copytree(few, tmp_path / "few")
    shutil.copytree(written("mds"), tmp_path / "mds")
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "http.server", port, "-b", "127.0.0.1", "-d", tmp_path]
    with servers.listening(port, *command):
        assert pairs(ingest.open(f"{url}/few/list.csv")) == pairs(ingest.open(few / "list.csv"))
        with pytest.raises(ingest.SourceError, match="does not serve ranges"):
            pairs(ingest.open(f"{url}/mds"))
        with pytest.raises(ingest.SourceError, match=r"cannot be listed. Name a manifest"):
            ingest.open(f"{url}/few/images")
