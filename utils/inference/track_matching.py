"""Match the faces of a frame to those of earlier frames, by extrapolated position and by appearance."""

from dataclasses import dataclass, field

import numpy as np

from ..geometry import FloatArray, compute_iou, get_box_centers, get_box_sizes, get_crop_transforms
from ..images.cropping import ScaledImage, extract_crops

TRACK_TIMEOUT_FRAMES = 45  # the number of frames for which an occluded face keeps its track id
MAX_MATCH_COST = 2  # a distance of one box size from the expected position costs 1, as does a different appearance
APPEARANCE_SCALE = 30  # the mean difference in gray levels between the thumbnails of two people
THUMBNAIL_SIZE = (12, 12)
TRACK_MOMENTUM = 0.8  # the decay of the running averages of velocity and thumbnail
SAME_FACE_IOU_THRESHOLD = 0.5


@dataclass
class Track:
    track_id: int
    box: FloatArray  # the expected position
    thumbnail: FloatArray
    velocity: FloatArray = field(default_factory=lambda: np.zeros(2))  # in pixels per frame
    missed_frame_count: int = 0


class TrackMatcher:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.next_id = 0

    def assign_ids(self, image: ScaledImage, boxes: FloatArray) -> list[int]:
        """Return the track id of each of the next frame's (N, 4) `boxes`."""
        for track in self.tracks:
            track.box = track.box + [*track.velocity, 0, 0]
            track.missed_frame_count += 1
        if len(self.tracks) == len(boxes) == 1 and compute_iou(self.tracks[0].box, boxes[0]) > SAME_FACE_IOU_THRESHOLD:
            [track] = self.tracks
            self._update_track(track, boxes[0], track.thumbnail)  # a single track needs no new thumbnail
            return [track.track_id]
        thumbnails = _extract_thumbnails(image, boxes)
        matches = self._match_tracks(boxes, thumbnails)
        for index, track in matches.items():
            self._update_track(track, boxes[index], thumbnails[index])
        for index in range(len(boxes)):
            if index not in matches:
                matches[index] = Track(self.next_id, boxes[index], thumbnails[index])
                self.tracks.append(matches[index])
                self.next_id += 1
        self.tracks = [track for track in self.tracks if track.missed_frame_count <= TRACK_TIMEOUT_FRAMES]
        return [matches[index].track_id for index in range(len(boxes))]

    def _match_tracks(self, boxes: FloatArray, thumbnails: FloatArray) -> dict[int, Track]:
        """Return the matched track by index into `boxes`. Pairs are matched greedily, in order of increasing cost."""
        candidate_pairs = [
            (cost, track_index, box_index)
            for track_index, track in enumerate(self.tracks)
            for box_index, cost in enumerate(_compute_costs(track, boxes, thumbnails))
        ]
        matches: dict[int, int] = {}
        for cost, track_index, box_index in sorted(candidate_pairs):
            if cost < MAX_MATCH_COST and box_index not in matches and track_index not in matches.values():
                matches[box_index] = track_index
        return {box_index: self.tracks[track_index] for box_index, track_index in matches.items()}

    def _update_track(self, track: Track, box: FloatArray, thumbnail: FloatArray) -> None:
        # While two faces overlap, a measurement may belong to either, so both keep their velocity and thumbnail.
        if not any(other_track is not track and compute_iou(other_track.box, box) > 0 for other_track in self.tracks):
            residual = (get_box_centers(box) - get_box_centers(track.box)) / track.missed_frame_count
            track.velocity = track.velocity + (1 - TRACK_MOMENTUM) * residual
            track.thumbnail = TRACK_MOMENTUM * track.thumbnail + (1 - TRACK_MOMENTUM) * thumbnail
        track.box = box
        track.missed_frame_count = 0


def _extract_thumbnails(image: ScaledImage, boxes: FloatArray) -> FloatArray:
    if not len(boxes):
        return np.zeros((0, *THUMBNAIL_SIZE, 3))
    return extract_crops([image] * len(boxes), get_crop_transforms(boxes), THUMBNAIL_SIZE).astype(float)


def _compute_costs(track: Track, boxes: FloatArray, thumbnails: FloatArray) -> FloatArray:
    track_size = get_box_sizes(track.box)
    offsets = get_box_centers(boxes) - get_box_centers(track.box)
    distances = np.linalg.norm(offsets, axis=1) / track_size
    if track.missed_frame_count > 1:  # a face that left the frame may also return where it was last detected
        offsets_from_last = offsets + track.missed_frame_count * track.velocity
        distances = np.minimum(distances, np.linalg.norm(offsets_from_last, axis=1) / track_size)
    appearance_costs = abs(thumbnails - track.thumbnail).mean((1, 2, 3)) / APPEARANCE_SCALE
    # A partly occluded face has a different thumbnail, so the appearance cost is clipped below MAX_MATCH_COST.
    scale_costs = abs(np.log(get_box_sizes(boxes) / track_size))
    return np.asarray(distances + scale_costs + appearance_costs.clip(0, 1))
