package mega;

import com.sun.jna.Callback;
import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.Structure;
import com.sun.jna.ptr.ByteByReference;
import com.sun.jna.ptr.PointerByReference;
import java.util.Map;

/** The part of mega.h that {@link Mega} uses. A size_t is a long, since libmega is only built for 64 bits. */
interface LibMega extends Library {
    LibMega C = Native.load("mega", LibMega.class, Map.of(Library.OPTION_STRING_ENCODING, "UTF-8"));
    int HOST = -1;

    @Structure.FieldOrder({"name", "value"})
    class Setting extends Structure {
        public String name, value;
    }

    @Structure.FieldOrder({"address", "variant", "revision"})
    class Source extends Structure {
        public String address, variant, revision;
    }

    @Structure.FieldOrder({"name", "dtype", "shape", "rank", "size"})
    class TensorInfo extends Structure {
        public String name, dtype;
        public Pointer shape;
        public long rank, size;
    }

    @Structure.FieldOrder({"name", "destination", "size"})
    class Read extends Structure {
        public String name;
        public Pointer destination;
        public long size;
    }

    interface WarningReceiver extends Callback {
        void invoke(String warning, Pointer context);
    }

    int mega_error_kind(Pointer error);
    String mega_error_message(Pointer error);
    String mega_error_hint(Pointer error);
    void mega_error_free(Pointer error);

    Pointer mega_loader_new(Setting[] settings, long count, PointerByReference loader);
    Pointer mega_loader_take_warnings(Pointer loader, WarningReceiver receive, Pointer context);
    void mega_loader_free(Pointer loader);

    Pointer mega_model_open(Pointer loader, Source source, PointerByReference model);
    String mega_model_version(Pointer model);
    long mega_model_tensor_count(Pointer model);
    TensorInfo mega_model_tensors(Pointer model);
    Pointer mega_model_read(Pointer model, Read[] reads, long count, int device, ByteByReference verified);
    void mega_model_free(Pointer model);

    Pointer mega_prefetch(Pointer loader, Source source, PointerByReference folder);
    String mega_folder_path(Pointer folder);
    void mega_folder_free(Pointer folder);
}
