package mega;

import static mega.LibMega.C;

import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.ByteByReference;
import com.sun.jna.ptr.PointerByReference;
import java.io.IOException;
import java.lang.ref.Reference;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;

/**
 * Loads model weights from object storage into memory, through a checked local cache.
 *
 * <p>Calls block, and the calls on one object take turns. Close each object to release it.
 */
public final class Mega implements AutoCloseable {
    /** In the order of MegaErrorKind in mega.h. */
    public enum ErrorKind {
        INTERNAL, NOT_FOUND, ACCESS_DENIED, UNREACHABLE, THROTTLED, CHANGED, CORRUPT, INVALID_FORMAT, UNSUPPORTED,
        NO_SPACE, OFFLINE, CONFLICT, DEVICE, IO, INVALID_ARGUMENT
    }

    /** A failure, with its class and with what to do next. */
    public static final class MegaException extends IOException {
        private static final long serialVersionUID = 1;
        public final ErrorKind kind;
        public final String hint;

        private MegaException(Pointer error) {
            super(C.mega_error_message(error));
            int index = C.mega_error_kind(error) - 1;
            kind = index < ErrorKind.values().length ? ErrorKind.values()[index] : ErrorKind.INTERNAL;
            hint = C.mega_error_hint(error);
        }
    }

    /** A path or a URL. The variant and the revision may be null. */
    public record Source(String address, String variant, String revision) {
        private LibMega.Source raw() {
            var raw = new LibMega.Source();
            raw.address = withoutZero(address);
            raw.variant = withoutZero(variant);
            raw.revision = withoutZero(revision);
            return raw;
        }
    }

    /** The dtype is spelt as in safetensors or ggml, and the size is in bytes. */
    public record Tensor(String name, String dtype, List<Long> shape, long size) {}

    private Pointer loader;

    /** The settings are values for MEGA_* variables, in place of the environment's. */
    public Mega(Map<String, String> settings) throws MegaException {
        var raw = settings.isEmpty() ? null : (LibMega.Setting[]) new LibMega.Setting().toArray(settings.size());
        int count = 0;
        for (var setting : settings.entrySet()) {
            raw[count].name = withoutZero(setting.getKey());
            raw[count++].value = withoutZero(setting.getValue());
        }
        var made = new PointerByReference();
        check(C.mega_loader_new(raw, count, made));
        loader = made.getValue();
    }

    public Model open(String address) throws MegaException {
        return open(new Source(address, null, null));
    }

    /** Opens one version of a model, and reads its headers. */
    public synchronized Model open(Source source) throws MegaException {
        var made = new PointerByReference();
        check(C.mega_model_open(unclosed(loader), source.raw(), made));
        return new Model(made.getValue());
    }

    /** Brings a model, with its config and its tokenizer, onto local disk. */
    public synchronized Folder prefetch(Source source) throws MegaException {
        var made = new PointerByReference();
        check(C.mega_prefetch(unclosed(loader), source.raw(), made));
        return new Folder(made.getValue());
    }

    /** The warnings since the last call, such as that a cached version was used in an outage. */
    public synchronized List<String> takeWarnings() throws MegaException {
        var warnings = new ArrayList<String>();
        check(C.mega_loader_take_warnings(unclosed(loader), (warning, context) -> warnings.add(warning), null));
        return warnings;
    }

    @Override
    public synchronized void close() {
        C.mega_loader_free(loader);
        loader = null;
    }

    /** One version of a model. Every read gives bytes of this version, or fails. */
    public static final class Model implements AutoCloseable {
        private Pointer model;

        private Model(Pointer model) {
            this.model = model;
        }

        public synchronized String version() {
            return C.mega_model_version(unclosed(model));
        }

        public synchronized List<Tensor> tensors() {
            int count = (int) C.mega_model_tensor_count(unclosed(model));
            var tensors = new ArrayList<Tensor>();
            if (count == 0) {
                return tensors;
            }
            for (var info : (LibMega.TensorInfo[]) C.mega_model_tensors(model).toArray(count)) {
                var shape = info.rank == 0 ? new long[0] : info.shape.getLongArray(0, (int) info.rank);
                tensors.add(new Tensor(info.name, info.dtype, Arrays.stream(shape).boxed().toList(), info.size));
            }
            return tensors;
        }

        /**
         * Fills each direct buffer, from its position to its limit, with the tensor of that name, which must be of that
         * size. Returns whether every byte was compared with a checksum that the source publishes.
         */
        public synchronized boolean read(Map<String, ByteBuffer> buffers) throws MegaException {
            var reads = buffers.isEmpty() ? null : (LibMega.Read[]) new LibMega.Read().toArray(buffers.size());
            var held = new ArrayList<ByteBuffer>();
            for (var entry : buffers.entrySet()) {
                ByteBuffer buffer = entry.getValue();
                if (!buffer.isDirect() || buffer.isReadOnly()) {
                    throw new IllegalArgumentException("the buffer for " + entry.getKey() + " must be direct and writable");
                }
                var read = reads[held.size()];
                read.name = withoutZero(entry.getKey());
                read.destination = buffer.hasRemaining() ? Native.getDirectBufferPointer(buffer).share(buffer.position()) : null;
                read.size = buffer.remaining();
                held.add(buffer);
            }
            var verified = new ByteByReference();
            try {
                check(C.mega_model_read(unclosed(model), reads, held.size(), LibMega.HOST, verified));
            } finally {
                Reference.reachabilityFence(held);
            }
            return verified.getValue() != 0;
        }

        @Override
        public synchronized void close() {
            C.mega_model_free(model);
            model = null;
        }
    }

    /** A folder with one whole version of a model. It is not evicted until this is closed. */
    public static final class Folder implements AutoCloseable {
        private Pointer folder;

        private Folder(Pointer folder) {
            this.folder = folder;
        }

        public synchronized Path path() {
            return Path.of(C.mega_folder_path(unclosed(folder)));
        }

        @Override
        public synchronized void close() {
            C.mega_folder_free(folder);
            folder = null;
        }
    }

    private static Pointer unclosed(Pointer handle) {
        if (handle == null) {
            throw new IllegalStateException("it has been closed");
        }
        return handle;
    }

    /** C would take the text to end at a zero, and so open something else. */
    private static String withoutZero(String text) {
        if (text != null && text.indexOf(0) >= 0) {
            throw new IllegalArgumentException("the text has a zero in it");
        }
        return text;
    }

    private static void check(Pointer error) throws MegaException {
        if (error != null) {
            var exception = new MegaException(error);
            C.mega_error_free(error);
            throw exception;
        }
    }
}
