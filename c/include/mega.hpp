// libmega for C++17: each class owns one handle of mega.h, and a failure is thrown as mega::Error.
// The comments in mega.h apply.
#ifndef MEGA_HPP
#define MEGA_HPP

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "mega.h"

namespace mega {

class Error : public std::runtime_error {
public:
    explicit Error(const MegaError *error)
        : std::runtime_error(mega_error_message(error)), kind(mega_error_kind(error)), hint(mega_error_hint(error)) {}

    MegaErrorKind kind;
    std::string hint;
};

namespace detail {

template <auto free> struct Deleter {
    template <class T> void operator()(T *handle) const { free(handle); }
};

template <class T, auto free> using Handle = std::unique_ptr<T, Deleter<free>>;

inline void check(MegaError *result) {
    if (Handle<MegaError, mega_error_free> error{result}) throw Error(error.get());
}

// Calls a function whose last argument is a handle to make.
template <class T, class Function, class... Arguments> T *make(Function function, Arguments... arguments) {
    T *handle = nullptr;
    check(function(arguments..., &handle));
    return handle;
}

} // namespace detail

struct Source {
    Source(std::string path_or_url) : address(std::move(path_or_url)) {}
    Source(const char *path_or_url) : address(path_or_url) {}

    MegaSource raw() const {
        return {address.c_str(), variant ? variant->c_str() : nullptr, revision ? revision->c_str() : nullptr};
    }

    std::string address;
    std::optional<std::string> variant, revision;
};

class View {
public:
    explicit View(MegaView *handle) : handle_(handle) {}

    const void *data() const { return mega_view_data(handle_.get()); }
    uint64_t size() const { return mega_view_size(handle_.get()); }

private:
    detail::Handle<MegaView, mega_view_free> handle_;
};

class Model {
public:
    explicit Model(MegaModel *handle) : handle_(handle) {}

    std::string version() const { return mega_model_version(handle_.get()); }
    bool is_stale() const { return mega_model_is_stale(handle_.get()); }

    // Their pointers last as long as the model.
    std::vector<MegaTensorInfo> tensors() const {
        const MegaTensorInfo *first = mega_model_tensors(handle_.get());
        return {first, first + mega_model_tensor_count(handle_.get())};
    }

    // Returns whether the bytes are verified.
    bool read(const std::vector<MegaRead> &reads, int32_t device = MEGA_HOST) const {
        bool verified = false;
        detail::check(mega_model_read(handle_.get(), reads.data(), reads.size(), device, &verified));
        return verified;
    }

    bool read(const std::string &name, void *destination, uint64_t size, int32_t device = MEGA_HOST) const {
        return read({{name.c_str(), destination, size}}, device);
    }

    View view(const std::string &name, int32_t device = MEGA_HOST) const {
        return View(detail::make<MegaView>(mega_model_view, handle_.get(), name.c_str(), device));
    }

private:
    detail::Handle<MegaModel, mega_model_free> handle_;
};

class File {
public:
    explicit File(MegaFile *handle) : handle_(handle) {}

    uint64_t size() const { return mega_file_size(handle_.get()); }

    void read(uint64_t offset, void *destination, uint64_t size, int32_t device = MEGA_HOST) const {
        detail::check(mega_file_read(handle_.get(), offset, destination, size, device));
    }

private:
    detail::Handle<MegaFile, mega_file_free> handle_;
};

class Folder {
public:
    explicit Folder(MegaFolder *handle) : handle_(handle) {}

    std::string path() const { return mega_folder_path(handle_.get()); }
    std::string version() const { return mega_folder_version(handle_.get()); }

private:
    detail::Handle<MegaFolder, mega_folder_free> handle_;
};

class Loader {
public:
    // `settings` has values for MEGA_* variables, in place of the environment's.
    explicit Loader(const std::map<std::string, std::string> &settings = {}) {
        std::vector<MegaSetting> raw;
        for (const auto &[name, value] : settings) raw.push_back({name.c_str(), value.c_str()});
        handle_.reset(detail::make<MegaLoader>(mega_loader_new, raw.data(), raw.size()));
    }

    Model open(const Source &source) const { return Model(from<MegaModel>(mega_model_open, source)); }
    File open_file(const Source &source) const { return File(from<MegaFile>(mega_file_open, source)); }
    Folder prefetch(const Source &source) const { return Folder(from<MegaFolder>(mega_prefetch, source)); }

    std::vector<std::string> take_warnings() const {
        std::vector<std::string> warnings;
        // An exception must not cross the library.
        auto keep = [](const char *warning, void *list) noexcept {
            static_cast<std::vector<std::string> *>(list)->emplace_back(warning);
        };
        detail::check(mega_loader_take_warnings(handle_.get(), keep, &warnings));
        return warnings;
    }

private:
    template <class T, class Function> T *from(Function open, const Source &source) const {
        const MegaSource raw = source.raw();
        return detail::make<T>(open, handle_.get(), &raw);
    }

    detail::Handle<MegaLoader, mega_loader_free> handle_;
};

} // namespace mega

#endif // MEGA_HPP
