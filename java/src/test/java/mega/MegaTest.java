package mega;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.HashMap;
import java.util.HashSet;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** scripts/test-java starts the store, names the model in TEST_SOURCE, and describes it in the file TEST_EXPECTED. */
public class MegaTest {
    @Rule
    public final TemporaryFolder cache = new TemporaryFolder();

    @Test
    public void aModelIsLoadedWithTheRightDigests() throws Exception {
        String source = System.getenv("TEST_SOURCE");
        try (var mega = new Mega(Map.of("MEGA_CACHE_DIR", cache.getRoot().getPath())); var model = mega.open(source)) {
            var buffers = new HashMap<String, ByteBuffer>();
            for (var tensor : model.tensors()) {
                buffers.put(tensor.name(), ByteBuffer.allocateDirect((int) tensor.size() + 3).position(3));
            }
            assertTrue(model.read(buffers));
            var found = new HashSet<String>();
            for (var tensor : model.tensors()) {
                var sha256 = MessageDigest.getInstance("SHA-256");
                sha256.update(buffers.get(tensor.name()));
                String digest = HexFormat.of().formatHex(sha256.digest());
                found.add(String.join(" ", tensor.name(), tensor.dtype(), tensor.shape().toString(), digest));
            }
            assertEquals(new HashSet<>(Files.readAllLines(Path.of(System.getenv("TEST_EXPECTED")))), found);

            try (var folder = mega.prefetch(new Mega.Source(source, null, model.version()))) {
                assertTrue(folder.path().startsWith(cache.getRoot().toPath()));
                assertTrue(Files.exists(folder.path().resolve("config.json")));
            }
            assertEquals(List.of(), mega.takeWarnings());

            var absent = assertThrows(Mega.MegaException.class, () -> mega.open(source + "äbsent.safetensors"));
            assertEquals(Mega.ErrorKind.NOT_FOUND, absent.kind);
            assertTrue(absent.getMessage().contains("äbsent") && !absent.hint.isEmpty());
            var tooSmall = Map.of(model.tensors().get(0).name(), ByteBuffer.allocateDirect(1));
            assertEquals(Mega.ErrorKind.INVALID_ARGUMENT, assertThrows(Mega.MegaException.class, () -> model.read(tooSmall)).kind);
            model.close();
            assertThrows(IllegalStateException.class, model::version);
        }
    }
}
